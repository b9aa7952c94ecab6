// `mma.sync`, written from the fragment layouts in the PTX manual and not from the compiler under
// test. Elements are numbered as there: through a thread's registers, from low bits to high.
#include "kernel.h"

namespace stand_in {

template <class Element>
static Element element(const u32* registers, int i) {
    constexpr int EACH = 4 / sizeof(Element);
    return Element(registers[i / EACH] >> (i % EACH * 8 * sizeof(Element)));
}

template <class T, int K>
static void accumulate(Operands* const lanes[32], const T (&a)[16][K], const T (&b)[K][8]) {
    T product[16][8] = {};
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < K; k++)
            for (int column = 0; column < 8; column++)
                product[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) {
            u32& d = lanes[lane]->mma.d[i];
            d = bits<u32>(bits<T>(d) + product[lane / 4 + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)]);
        }
}

static void m16n8k16(Operands* const lanes[32], bool half) {
    auto widen = [half](u16 x) { return half ? widen_half(x) : bits<float>(u32(x) << 16); };
    float a[16][16], b[16][8];
    for (int lane = 0; lane < 32; lane++) {
        int group = lane / 4, member = lane % 4;
        for (int i = 0; i < 8; i++) {
            int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] =
                widen(element<u16>(lanes[lane]->mma.a, i));
        }
        for (int i = 0; i < 4; i++)
            b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] =
                widen(element<u16>(lanes[lane]->mma.b, i));
    }
    accumulate(lanes, a, b);
}

static void m16n8k32(Operands* const lanes[32]) {
    u32 a[16][32], b[32][8];  // unsigned, since the sums wrap
    for (int lane = 0; lane < 32; lane++) {
        int group = lane / 4, member = lane % 4;
        for (int i = 0; i < 16; i++) {
            int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
            a[row][member * 4 + (i & 3) + (i < 8 ? 0 : 16)] = element<u8>(lanes[lane]->mma.a, i);
        }
        for (int i = 0; i < 8; i++)
            b[member * 4 + (i & 3) + (i < 4 ? 0 : 16)][group] = element<i8>(lanes[lane]->mma.b, i);
    }
    accumulate(lanes, a, b);
}

void multiply_fragments(Wait kind, Operands* const lanes[32]) {
    kind == MMA_U8_S8 ? m16n8k32(lanes) : m16n8k16(lanes, kind == MMA_F16);
}

}  // namespace stand_in
