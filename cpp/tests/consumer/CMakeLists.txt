cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES C CXX)

find_package(rocke 0.1 REQUIRED)
add_executable(consumer ../builder.c)
target_link_libraries(consumer PRIVATE rocke::core)
