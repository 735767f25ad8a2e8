// A library that loads, and has none of NVRTC's functions. Tests copy it under NVRTC's name.
extern "C" int twinfuse_nvrtc_stub() { return 0; }
