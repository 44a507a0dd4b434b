# The job pool `compilers`: MAX_JOBS wide if that is set, else as wide as cores and free memory allow.

set(mebibytes_per_job 1500)

cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
cmake_host_system_information(RESULT free QUERY AVAILABLE_PHYSICAL_MEMORY)
# A container's limit does not show in the system's figure.
if(EXISTS /sys/fs/cgroup/memory.max)
  file(STRINGS /sys/fs/cgroup/memory.max limit)
  if(limit MATCHES "^[0-9]+$")
    math(EXPR limit "${limit} >> 20")
    if(limit LESS free)
      set(free ${limit})
    endif()
  endif()
endif()

math(EXPR jobs "${free} / ${mebibytes_per_job}")
if("$ENV{MAX_JOBS}" MATCHES "^[1-9][0-9]*$")
  set(jobs $ENV{MAX_JOBS})
elseif(jobs GREATER cores)
  set(jobs ${cores})
elseif(jobs LESS 1)
  set(jobs 1)
endif()
set_property(GLOBAL PROPERTY JOB_POOLS compilers=${jobs})
message(STATUS "cute_attn compiles with ${jobs} jobs")
