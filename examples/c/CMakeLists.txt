# cmake -B build -DCMAKE_PREFIX_PATH=DIR && cmake --build build && build/gram
cmake_minimum_required(VERSION 3.16)
project(gram Fortran)

find_package(tilewright REQUIRED)
add_executable(gram gram.f90 ${tilewright_FORTRAN_MODULE})
target_link_libraries(gram tilewright::tilewright)
