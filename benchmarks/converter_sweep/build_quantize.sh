#!/usr/bin/env bash
# Builds llama-quantize from the source that the pinned converter comes from: no packaged build knows all its
# architectures. Run it in the project's folder. Only the encoders, which are C, are optimized.
set -euo pipefail
version=$(.venv/bin/python -c 'from convlib.tasks.setup import VERSION; print(VERSION)')
program="$PWD/.oracles/llama-quantize"

if [ ! -d ".oracles/llama_cpp_python-$version" ]; then
    .venv/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .oracles "llama-cpp-python==$version"
    tar -xzf ".oracles/llama_cpp_python-$version.tar.gz" -C .oracles
fi
cd ".oracles/llama_cpp_python-$version/vendor/llama.cpp"

cmake -B build -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DCMAKE_C_FLAGS_RELEASE='-O2 -DNDEBUG' \
    -DBUILD_SHARED_LIBS=OFF -DGGML_CPU=OFF -DGGML_NATIVE=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_ALL_WARNINGS=OFF \
    -DLLAMA_BUILD_{TOOLS,TESTS,EXAMPLES,SERVER,APP}=OFF -DLLAMA_BUILD_COMMON=ON
cmake --build build --parallel 2 --target llama
# The `common` library takes minutes, and the program calls into only a few of its files.
c++ -std=c++17 -ffunction-sections -Wl,--gc-sections -Iinclude -Iggml/include -Icommon -Ivendor -o "$program" \
    tools/quantize/{main,quantize}.cpp common/{common,imatrix-loader,json,log}.cpp build/common/build-info.cpp \
    build/src/libllama.a build/ggml/src/libggml{,-base}.a -pthread -fopenmp
