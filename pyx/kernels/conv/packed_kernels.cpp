// Compiled once for each instruction set. igemm_kernels.cpp puts these in its table.
#include "conv/packed.h"

namespace convdrop::CONVDROP_ISA {

template <class T>
void PackedKernels<T>::multiply(const PackedProduct* job) {
    if constexpr (kLanes<T> > 1) multiply_packed_tiles<T>(*job, std::make_integer_sequence<int, kMaxPackedWidth * kMaxTilePoints>{});
}

template <class T>
void PackedKernels<T>::finish_pixels(const Epilogue* epilogue, char* out, int64_t pixels, int64_t pitch, int64_t first_channel,
                                     int64_t channels) {
    finish_in_place<T>(*epilogue, out, pixels, pitch, first_channel, channels);
}

template struct PackedKernels<float>;
template struct PackedKernels<double>;

}  // namespace convdrop::CONVDROP_ISA
