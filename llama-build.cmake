# The binding never loads llama.cpp's `common` library or its HTTP server, which are much of the build.
# A -D option would be overridden, so the Makefile has llama.cpp's project include this file.
set(LLAMA_BUILD_COMMON OFF)
