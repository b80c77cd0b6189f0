// The most that a core multiplies: one instruction, on twelve sums that wait for nothing. kernels.py compiles this.

#define SUMS ".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n"
#define PEAK(name, instruction, vector)                                                                   \
  extern "C" void name(long turns) {                                                                      \
    asm volatile("vzeroall");                                                                             \
    for (long turn = 0; turn < turns; ++turn)                                                             \
      asm volatile(SUMS instruction " %%" vector "14, %%" vector "15, %%" vector "\\sum\n.endr" ::: "cc"); \
    asm volatile("vzeroupper");                                                                           \
  }

PEAK(floats_512, "vfmadd231ps", "zmm")
PEAK(bf16_512, "vdpbf16ps", "zmm")
PEAK(shorts_256, "vpmaddwd", "ymm")
PEAK(shorts_vnni_256, "%{vex%} vpdpwssd", "ymm")
PEAK(shorts_vnni_512, "vpdpwssd", "zmm")
PEAK(bytes_256, "vpmaddubsw", "ymm")
PEAK(bytes_512, "vpmaddubsw", "zmm")
PEAK(vnni_256, "%{vex%} vpdpbusd", "ymm")
PEAK(vnni_512, "vpdpbusd", "zmm")
