# How Callboard builds llama.cpp. It is included by llama.cpp's project, through CMAKE_PROJECT_llama.cpp_INCLUDE.

# The binding never loads llama.cpp's `common` library or its HTTP server, which are much of the build.
# The binding would override a -D option.
set(LLAMA_BUILD_COMMON OFF)

# The RPC backend lets a model use other hosts' devices. It opens no connection unless an engine names a worker.
if(NOT DEFINED GGML_RPC)
    set(GGML_RPC ON)
endif()

# GCC 12's `_tile_loadconfig` does not say that it reads all 64 bytes of the AMX tile configuration. So GCC drops the
# stores that fill it, and the first batch of several tokens dies of SIGILL. These flags keep the stores.
function(callboard_keep_amx_stores)
    set(folder "${PROJECT_SOURCE_DIR}/ggml/src")
    set_property(
        SOURCE "${folder}/ggml-cpu/amx/mmq.cpp" DIRECTORY "${folder}"
        APPEND PROPERTY COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-tree-dse;-fno-dse>"
    )
endfunction()

# A source file's options can be set only once its folder has been read.
cmake_language(DEFER CALL callboard_keep_amx_stores)
