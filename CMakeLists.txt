cmake_minimum_required(VERSION 3.26)
project(cute_attn LANGUAGES CXX)

set(CUTE_ATTN_VARIANTS "" CACHE STRING "Build only the variants whose name matches this regex")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
find_program(CCACHE ccache)
if(CCACHE)
  # Relative paths let one checkout reuse what another compiled. Depend mode saves each miss a run of
  # the preprocessor, which is an eighth of a kernel's time.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
                                  CCACHE_DEPEND=1 ${CCACHE})
endif()

include(third_party/packages.cmake)
include(third_party/cuda.cmake)
include(cmake/architectures.cmake)
include(cmake/jobs.cmake)
include(cmake/kernels.cmake)

# Planning needs neither CUDA nor torch, so tools and tests can link it alone.
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/api/*.cpp csrc/runtime/*.cpp)
file(GLOB planning_sources CONFIGURE_DEPENDS csrc/*/*.cpp)
list(REMOVE_ITEM planning_sources ${binding_sources})

add_executable(plan_dump EXCLUDE_FROM_ALL tools/plan_dump.cpp ${planning_sources})
target_compile_features(plan_dump PRIVATE cxx_std_20)
# It hashes the bytes of kernels' parameters, so their padding must be 0.
target_compile_options(plan_dump PRIVATE -Wall -O1 -ftrivial-auto-var-init=zero)
target_include_directories(plan_dump PRIVATE csrc)

# ccache does not see the embedded files, and would answer with the kernels of an earlier build.
add_library(images OBJECT ${IMAGES_SOURCE})
target_compile_features(images PRIVATE cxx_std_20)
target_include_directories(images PRIVATE csrc)
set_target_properties(images PROPERTIES CXX_COMPILER_LAUNCHER "" CXX_VISIBILITY_PRESET hidden
                                        POSITION_INDEPENDENT_CODE ON)

add_library(cute_attn MODULE ${binding_sources} ${planning_sources} $<TARGET_OBJECTS:images>)
target_compile_features(cute_attn PRIVATE cxx_std_20)
target_compile_options(cute_attn PRIVATE -Wall)
target_compile_definitions(cute_attn PRIVATE TORCH_TARGET_VERSION=0x020a000000000000
                                             CUTE_ATTN_CUTLASS_VERSION="${CUTLASS_VERSION}")
target_include_directories(cute_attn PRIVATE csrc)
target_include_directories(cute_attn SYSTEM PRIVATE ${TORCH_DIR}/include)
target_link_libraries(cute_attn PRIVATE ${TORCH_DIR}/lib/libtorch_cpu.so CUDA::cudart_static)
# The private CUDA runtime must not stand in for torch's.
target_link_options(cute_attn PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(cute_attn PROPERTIES CXX_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON
                                           JOB_POOL_COMPILE compilers)

# This test passes if it compiles. It runs here because only a build has nvcc and CUTLASS.
if(sm90a)
  add_custom_command(
    OUTPUT layouts.ptx
    COMMAND ${NVCC} ${nvcc_flags} -ptx -arch=sm_90a -MD -MF layouts.d
            ${PROJECT_SOURCE_DIR}/tests/layouts.cu -o layouts.ptx
    DEPENDS tests/layouts.cu
    DEPFILE layouts.d
    JOB_POOL compilers
    COMMENT "Checking the layouts against CuTe's"
    VERBATIM)
  add_custom_target(layouts ALL DEPENDS layouts.ptx)
endif()

install(TARGETS cute_attn DESTINATION cute_attn)
install(FILES ${CUTLASS_LICENSE} DESTINATION cute_attn/licenses RENAME CUTLASS.txt)
