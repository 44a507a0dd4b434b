# Compiles the rows of variants.def, and the passes, to fatbins, and embeds them all.
# Sets IMAGES_SOURCE and nvcc_flags. Compiling device code alone skips nvcc's host pass, which is
# half its time.

set(csrc ${PROJECT_SOURCE_DIR}/csrc)
set(kernels ${PROJECT_BINARY_DIR}/kernels)
file(MAKE_DIRECTORY ${kernels})

# These are the values of `targets` in variants.def. Portable kernels take one front-end pass for all
# cards, and a second one if they use Hopper's instructions.
list(TRANSFORM SASS_TARGETS PREPEND sm_ OUTPUT_VARIABLE codes)
if(PTX_TARGET)
  list(APPEND codes compute_${PTX_TARGET})
endif()
list(TRANSFORM codes PREPEND -gencode=arch=compute_80,code= OUTPUT_VARIABLE portable)
list(TRANSFORM portable REPLACE "80,code=sm_90" "90,code=sm_90" OUTPUT_VARIABLE portable_sm90)
if(90 IN_LIST SASS_TARGETS)
  set(sm90a -gencode=arch=compute_90a,code=sm_90a)
endif()

set(nvcc_flags -ccbin ${NVCC_HOST_COMPILER} -std=c++20 -O3 -DNDEBUG --expt-relaxed-constexpr
               -I${csrc} -I${CUTLASS_INCLUDE})

# The host finds the image under each of the further arguments.
macro(add_image name file targets)
  set(fatbin ${kernels}/${name}.fatbin)
  # -c changes nothing for nvcc, but tells ccache that this is a compilation.
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${NVCC} -c -fatbin ${${targets}} ${nvcc_flags}
            -MD -MF ${fatbin}.d ${file} -o ${fatbin}
    DEPENDS ${file}
    DEPFILE ${fatbin}.d
    JOB_POOL compilers
    COMMENT "Compiling ${name}"
    VERBATIM)
  list(APPEND fatbins ${fatbin})
  string(APPEND embeds "EMBED(${name}, \"${fatbin}\")\n")
  foreach(content ${ARGN})
    string(APPEND images "    {\"${content}\", ${name}_fatbin},\n")
  endforeach()
endmacro()

set(word " *([A-Za-z0-9_:/]+)")
file(STRINGS ${csrc}/plan/variants.def kernel_rows REGEX "^KERNEL")
file(STRINGS ${csrc}/plan/variants.def variant_rows REGEX "^VARIANT")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${csrc}/plan/variants.def)

foreach(row IN LISTS kernel_rows)
  if(NOT row MATCHES "^KERNEL\\(${word},${word},${word},${word},${word}\\)$")
    message(FATAL_ERROR "variants.def: cannot read '${row}'; a row takes one line")
  endif()
  set(kernel_${CMAKE_MATCH_1} ${CMAKE_MATCH_2} ${CMAKE_MATCH_3} ${CMAKE_MATCH_4} ${CMAKE_MATCH_5})
endforeach()

# A kernel's variants of one head dim share a file, because CuTe's headers take as long to compile
# as a plain variant does.
foreach(row IN LISTS variant_rows)
  if(NOT row MATCHES "^VARIANT\\(${word},${word},${word},${word}, *(.*)\\)$")
    message(FATAL_ERROR "variants.def: cannot read '${row}'; a row takes one line")
  elseif(NOT DEFINED kernel_${CMAKE_MATCH_1})
    message(FATAL_ERROR "variants.def: there is no KERNEL row for '${row}'")
  endif()
  set(kernel ${CMAKE_MATCH_1})
  set(stem ${CMAKE_MATCH_1}_${CMAKE_MATCH_2})
  set(builds ${CMAKE_MATCH_3})
  set(fields "${CMAKE_MATCH_5}")
  string(REGEX MATCH "^${kernel}_[^_]+" image ${stem})
  list(GET kernel_${kernel} 1 config)
  list(GET kernel_${kernel} 3 targets)
  set(dtypes fp16 bf16)
  if(builds STREQUAL "fp32")
    set(dtypes fp32)
    set(builds general)
  elseif(builds STREQUAL "e4m3")
    set(dtypes e4m3)
    set(builds plain)
  endif()
  string(REPLACE both "plain;general" builds ${builds})
  foreach(build IN LISTS builds)
    if(build STREQUAL "general")
      set(name ${stem}_general)
      set(general true)
    else()
      set(name ${stem})
      set(general false)
    endif()
    if(${targets} AND name MATCHES "${CUTE_ATTN_VARIANTS}")
      list(APPEND variant_images ${image})
      list(APPEND variants_of_${image} ${name})
      set(kernel_of_${image} ${kernel_${kernel}})
      string(APPEND entries_of_${image} "\nconstexpr ${config} ${name}{${fields}};\n")
      foreach(dtype IN LISTS dtypes)
        string(APPEND entries_of_${image} "CUTE_ATTN_ENTRY(${name}, ${general}, ${dtype})\n")
      endforeach()
    endif()
  endforeach()
endforeach()

list(REMOVE_DUPLICATES variant_images)
foreach(image IN LISTS variant_images)
  list(POP_FRONT kernel_of_${image} source config function targets)
  set(entries "${entries_of_${image}}")
  configure_file(${csrc}/plan/variant.cu.in ${kernels}/${image}.cu @ONLY)
  add_image(${image} ${kernels}/${image}.cu ${targets} ${variants_of_${image}})
endforeach()
if(NOT fatbins)
  message(FATAL_ERROR "CUTE_ATTN_VARIANTS='${CUTE_ATTN_VARIANTS}' matches no row of variants.def")
endif()
add_image(passes ${csrc}/passes/passes.cu portable_sm90 passes)
add_image(unfused_passes ${csrc}/unfused/passes.cu portable unfused_passes)
add_image(fp64_engine ${csrc}/fp64/engine.cu portable fp64_engine)

list(JOIN SASS_TARGETS ", " sass_targets)
set(IMAGES_SOURCE ${kernels}/images.cpp)
configure_file(${csrc}/runtime/images.cpp.in ${IMAGES_SOURCE} @ONLY)
set_source_files_properties(${IMAGES_SOURCE} PROPERTIES OBJECT_DEPENDS "${fatbins}")
