# Compiles each row of variants.def, and the passes, to a fatbin, and embeds them all.
# Sets IMAGES_SOURCE. Compiling device code alone skips nvcc's host pass, which is half its time.

set(dispatch ${PROJECT_SOURCE_DIR}/csrc/dispatch)
set(kernels ${PROJECT_BINARY_DIR}/kernels)
file(MAKE_DIRECTORY ${kernels})

# The portable kernels take one front-end pass for all targets.
list(TRANSFORM SASS_TARGETS PREPEND sm_ OUTPUT_VARIABLE codes)
if(PTX_TARGET)
  list(APPEND codes compute_${PTX_TARGET})
endif()
list(TRANSFORM codes PREPEND -gencode=arch=compute_80,code= OUTPUT_VARIABLE sm80_targets)
# Those in fp64 have a faster instruction on Hopper, which is worth a second pass.
list(TRANSFORM sm80_targets REPLACE "80,code=sm_90" "90,code=sm_90" OUTPUT_VARIABLE fp64_targets)
if(90 IN_LIST SASS_TARGETS)
  set(sm90_targets -gencode=arch=compute_90a,code=sm_90a)
endif()

macro(add_image name source targets)
  set(fatbin ${kernels}/${name}.fatbin)
  # -c changes nothing for nvcc, but tells ccache that this is a compilation.
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${NVCC} -c -fatbin ${${targets}}
            -ccbin ${NVCC_HOST_COMPILER} -std=c++20 -O3 -DNDEBUG --expt-relaxed-constexpr
            -I${PROJECT_SOURCE_DIR}/csrc -I${CUTLASS_INCLUDE} -MD -MF ${fatbin}.d ${source}
            -o ${fatbin}
    DEPENDS ${source}
    DEPFILE ${fatbin}.d
    JOB_POOL compilers
    COMMENT "Compiling ${name}"
    VERBATIM)
  list(APPEND fatbins ${fatbin})
  string(APPEND embeds "EMBED(${name}, \"${fatbin}\")\n")
  string(APPEND images "    {\"${name}\", ${name}_fatbin},\n")
endmacro()

set(row_pattern "^VARIANT\\(([a-z0-9]+), *([a-z0-9_]+), *([a-z0-9_]+), *([a-z0-9]+), *[0-9]+, *(.*)\\)$")
file(STRINGS ${dispatch}/variants.def rows REGEX "^VARIANT")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${dispatch}/variants.def)
foreach(row IN LISTS rows)
  if(NOT row MATCHES "${row_pattern}")
    message(FATAL_ERROR "variants.def: cannot read '${row}'; a row takes one line")
  endif()
  set(family ${CMAKE_MATCH_1})
  set(kernel ${CMAKE_MATCH_2})
  set(stem ${family}_${kernel}_${CMAKE_MATCH_3})
  set(builds ${CMAKE_MATCH_4})
  set(config "${CMAKE_MATCH_5}")
  set(targets ${family}_targets)
  if(kernel MATCHES "^fp64")
    set(targets fp64_targets)
  endif()
  # One function serves both unfused passes.
  string(REGEX REPLACE "^unfused_.*" unfused header ${kernel})
  string(REGEX REPLACE "^unfused_.*" run_unfused function ${kernel})
  string(COMPARE EQUAL ${builds} fp32 fp32)
  string(REPLACE fp32 general builds ${builds})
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
      configure_file(${dispatch}/variant.cu.in ${kernels}/${name}.cu @ONLY)
      add_image(${name} ${kernels}/${name}.cu ${targets})
    endif()
  endforeach()
endforeach()
if(NOT fatbins)
  message(FATAL_ERROR "CUTE_ATTN_VARIANTS='${CUTE_ATTN_VARIANTS}' matches no row of variants.def")
endif()
add_image(passes ${PROJECT_SOURCE_DIR}/csrc/passes/passes.cu sm80_targets)
add_image(unfused_passes ${PROJECT_SOURCE_DIR}/csrc/unfused/passes.cu sm80_targets)

list(JOIN SASS_TARGETS ", " sass_targets)
set(IMAGES_SOURCE ${kernels}/images.cpp)
configure_file(${dispatch}/images.cpp.in ${IMAGES_SOURCE} @ONLY)
set_source_files_properties(${IMAGES_SOURCE} PROPERTIES OBJECT_DEPENDS "${fatbins}")
