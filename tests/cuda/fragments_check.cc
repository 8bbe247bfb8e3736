// Sets the emulator's fragment maps, and the kernels' wgmma descriptor, against NVIDIA's CuTe.
// Prints each thing checked with its number of disagreements.
#include <cstdio>
#include <cute/tensor.hpp>

#include "../../custom_ops/cuda/wgmma_descriptor.h"
#include "emulator/fragments.h"

namespace {

// `ours` gives, for a thread and one of its values, what `theirs` should.
template <class Layout, class Ours>
void compare(const char* name, Layout theirs, Ours ours) {
  int wrong = 0;
  for (int thread = 0; thread < cute::size<0>(theirs); ++thread) {
    for (int value = 0; value < cute::size<1>(theirs); ++value) {
      wrong += int(theirs(thread, value)) != int(ours(thread, value));
    }
  }
  std::printf("%s %d\n", name, wrong);
}

// CuTe counts the elements of A [M, K], B [N, K] and C [M, N] down their columns.
int down_columns(simt::Element at, int rows) { return at.row + rows * at.column; }

template <class Instruction, auto kMapOfA = simt::mma_a, auto kMapOfB = simt::mma_b>
void compare_mma() {
  using Traits = cute::MMA_Traits<Instruction>;
  compare("mma.a", typename Traits::ALayout{},
          [](int lane, int value) { return down_columns(kMapOfA(lane, value), 16); });
  compare("mma.b", typename Traits::BLayout{}, [](int lane, int value) {
    const simt::Element at = kMapOfB(lane, value);
    return down_columns({at.column, at.row}, 8);
  });
  compare("mma.c", typename Traits::CLayout{},
          [](int lane, int value) { return down_columns(simt::mma_c(lane, value), 16); });
}

// Both of CuTe's layouts number the bits that are moved.
template <class Instruction>
void compare_ldmatrix(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  compare("ldmatrix", typename Traits::DstLayout{}, [&](int lane, int bit) {
    const simt::Element at = simt::ldmatrix_element(lane, bit / 16, transposed);
    return typename Traits::SrcLayout{}(at.row, 16 * at.column + bit % 16);
  });
}

// Each warp of a wgmma holds 16 rows, in the fragments of an mma.
void compare_wgmma_registers() {
  using Traits = cute::MMA_Traits<
      cute::SM90_64x128x16_F32F16F16_RS<cute::GMMA::Major::K, cute::GMMA::Major::K>>;
  compare("wgmma.a", Traits::ALayout{}, [](int thread, int value) {
    const simt::Element at = simt::mma_a(thread % 32, value);
    return down_columns({thread / 32 * 16 + at.row, at.column}, 64);
  });
  compare("wgmma.c", Traits::CLayout{}, [](int thread, int value) {
    const simt::Element at = simt::mma_c(thread % 32, value % 4);
    return down_columns({thread / 32 * 16 + at.row, value / 4 * 8 + at.column}, 64);
  });
}

void compare_wgmma_operand() {
  constexpr uint32_t kStart = 0x11400;
  const uint64_t descriptor = onnxq::cuda::swizzled_matrix_descriptor(kStart);

  // The fields as make_gmma_desc fills them for this panel, which it can only do on a device.
  const auto panel = cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<cute::half_t>{},
                                         cute::Shape<cute::_128, cute::_64>{});
  const auto plain = panel.layout_b();
  cute::GmmaDescriptor theirs;
  theirs.bitfield.start_address_ = kStart / 16;
  theirs.bitfield.leading_byte_offset_ = plain(0, 8) / 8;
  theirs.bitfield.stride_byte_offset_ = plain(8, 0) / 8;
  theirs.bitfield.layout_type_ = uint8_t(cute::GMMA::LayoutType::B128);
  std::printf("wgmma.descriptor %d\n", theirs.desc_ != descriptor);

  // The swizzle acts on byte addresses, and a descriptor moves along K by its start.
  int wrong = 0;
  for (int row = 0; row < 128; ++row) {
    for (int column = 0; column < 64; ++column) {
      const uint32_t address = panel.layout_a()(kStart + 2 * int(plain(row, column)));
      wrong += address != simt::wgmma_b_address(descriptor + column / 16 * 2, row, column % 16);
    }
  }
  std::printf("wgmma.b %d\n", wrong);
}

}  // namespace

int main() {
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>();
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN, simt::tf32_mma_a, simt::tf32_mma_b>();
  compare_ldmatrix<cute::SM75_U32x4_LDSM_N>(false);
  compare_ldmatrix<cute::SM75_U16x8_LDSM_T>(true);
  compare_wgmma_registers();
  compare_wgmma_operand();
}
