// What the threads of a threadgroup do together on a Radeon with waves of 32, for `tools/bench/radeon.py`.

namespace detail {

struct Line {
    uint number;
};

INLINE void threadgroup_barrier(Line) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
INLINE void simdgroup_barrier(Line) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
INLINE uint lane() { return __builtin_amdgcn_mbcnt_lo(~0u, 0); }
INLINE uint width() { return 32; }
INLINE uint uniform(uint value) { return value; }

template <class T> INLINE T shuffle(T value, uint from, Line) {
    int words[(sizeof(T) + 3) / 4] = {};
    __builtin_memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int &word : words) word = __builtin_amdgcn_ds_bpermute(4 * from, word);
    __builtin_memcpy(&value, words, sizeof(T));
    return value;
}

template <class Op, class T> INLINE T reduce(T value, Line line) {
#pragma unroll
    for (uint distance = 1; distance < 32; distance *= 2) value = Op::combine(value, shuffle(value, lane() ^ distance, line));
    return value;
}

// A Radeon has no matrices. These hold a lane's two elements in registers and compute nothing, so that the
// rest of a kernel for Apple Silicon can be measured.
template <class T> struct Fragment {
    Vector<T, 2> elements;
};

template <class T, class Pointer> INLINE Fragment<T> load(Pointer start, ulong stride, bool) {
    Fragment<T> fragment;
    __asm__ volatile("; simdgroup_load" : "=v"(fragment.elements) : "v"(start) : "memory");
    return fragment;
}

template <class T, class Pointer> INLINE void store(Fragment<T> fragment, Pointer start, ulong stride, bool) {
    __asm__ volatile("; simdgroup_store" : : "v"(fragment.elements), "v"(start) : "memory");
}

template <class T, class Operand>
INLINE Fragment<T> multiply_accumulate(Fragment<Operand> a, Fragment<Operand> b, Fragment<T> c, Line) {
    __asm__ volatile("; simdgroup_multiply_accumulate" : "+v"(c.elements) : "v"(a.elements), "v"(b.elements));
    return c;
}

}  // namespace detail
