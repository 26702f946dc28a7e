name: windows

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  zip:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates git make
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2 # Debian 12's glslang is too old.
      - run: make windows-check
      - uses: actions/upload-artifact@v4
        with:
          name: gloam-windows
          path: build/windows/gloam-*.zip
      - uses: actions/upload-artifact@v4
        with:
          name: gloam-windows-tests
          path: build/windows/tests/*.exe

  # The same programs, on Windows itself.
  native:
    needs: zip
    runs-on: windows-2022
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: build
          merge-multiple: true
      - run: unzip -q build/gloam-*.zip -d build && build/gloam.exe run demo -p Hello! </dev/null
      - run: for test in build/test_*.exe; do "$test"; done

  # nvcc works only with MSVC there, so Clang compiles the C for MSVC's libraries.
  cuda:
    runs-on: windows-2022
    timeout-minutes: 120
    env:
      LIBRARIES: C:/vcpkg/installed/x64-windows
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: ilammy/msvc-dev-cmd@v1
      - name: Install CUDA
        run: |
          $site = "https://developer.download.nvidia.com/compute/cuda/12.8.1/network_installers"
          Invoke-WebRequest "$site/cuda_12.8.1_windows_network.exe" -OutFile cuda.exe
          Start-Process ./cuda.exe "-s nvcc_12.8 cudart_12.8 thrust_12.8" -Wait
          Add-Content $env:GITHUB_PATH "$env:ProgramFiles/NVIDIA GPU Computing Toolkit/CUDA/v12.8/bin"
      - run: >
          vcpkg install --triplet x64-windows pkgconf jansson pcre2 utf8proc curl libsodium xxhash
          libmicrohttpd libpng libjpeg-turbo libwebp
      - run: >
          cmake -G Ninja -B build -DCMAKE_C_COMPILER=clang -DGLOAM_CUDA=ON -DGLOAM_VULKAN=OFF
          "-DCMAKE_PREFIX_PATH=$env:LIBRARIES"
          "-DPKG_CONFIG_EXECUTABLE=$env:LIBRARIES/tools/pkgconf/pkgconf.exe"
      - run: cmake --build build --target gloam_cuda
      - run: cmake --build build --target gloam
      - run: |
          Copy-Item "$env:LIBRARIES/bin/*.dll" build
          build/gloam.exe run demo --backend cpu -p Hello!
      - uses: actions/upload-artifact@v4
        with:
          name: gloam-windows-cuda
          path: |
            build/gloam.exe
            build/*.dll
