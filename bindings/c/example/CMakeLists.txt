# cmake -S . -B build -DCMAKE_PREFIX_PATH=DIR && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(symcoll_example C)

find_package(symcoll 0.1 REQUIRED)

add_executable(average average.c)
target_link_libraries(average symcoll::symcoll)

add_executable(pass_token pass_token.c)
target_link_libraries(pass_token symcoll::static)
