# Defines symcoll::symcoll, the shared library, and symcoll::static. Both have symcoll.h and shmem.h.
if(NOT TARGET symcoll::symcoll)
  get_filename_component(_symcoll "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(symcoll::symcoll SHARED IMPORTED)
  add_library(symcoll::static STATIC IMPORTED)
  set_target_properties(symcoll::symcoll symcoll::static PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${_symcoll}/include")
  set_target_properties(symcoll::symcoll PROPERTIES
    IMPORTED_LOCATION "${_symcoll}/lib/libsymcoll.so.1"
    IMPORTED_SONAME libsymcoll.so.1)
  set_target_properties(symcoll::static PROPERTIES
    IMPORTED_LOCATION "${_symcoll}/lib/libsymcoll.a"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")
  unset(_symcoll)
endif()
