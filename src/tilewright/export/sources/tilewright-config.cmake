# find_package(tilewright) gives the target tilewright::tilewright, and the module's source in tilewright_FORTRAN_MODULE.
get_filename_component(_tilewright "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(tilewright_FORTRAN_MODULE "${_tilewright}/include/tilewright.f90")
if(NOT TARGET tilewright::tilewright)
  add_library(tilewright::tilewright SHARED IMPORTED)
  set_target_properties(tilewright::tilewright PROPERTIES
    IMPORTED_LOCATION "${_tilewright}/lib/libtilewright.so"
    IMPORTED_SONAME libtilewright.so
    INTERFACE_INCLUDE_DIRECTORIES "${_tilewright}/include")
endif()
