cmake_minimum_required(VERSION 3.21)
project(select_time LANGUAGES CXX)

add_subdirectory(../../cpp rocke EXCLUDE_FROM_ALL)
add_executable(select_time main.cpp)
target_link_libraries(select_time PRIVATE rocke::core)
