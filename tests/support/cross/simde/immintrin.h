/* Stands in for the compiler's header: AVX2 stays native, and SIMDe supplies VNNI and AVX-512. */
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#include <stdint.h>
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE /* or unrolled tiles would take minutes to compile */
#include <simde/x86/avx512.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

/* Conversions that older SIMDe lacks. Each is its AVX2 form, on both halves. */
#define ON_HALVES(name, Result, HalfResult, Input, HalfInput, convert)                             \
  static inline Result name(Input whole) {                                                         \
    HalfInput in[2];                                                                               \
    memcpy(in, &whole, sizeof in);                                                                 \
    HalfResult out[2] = {convert(in[0]), convert(in[1])};                                          \
    Result result;                                                                                 \
    memcpy(&result, out, sizeof result);                                                           \
    return result;                                                                                 \
  }
#define TO_NEAREST_HALF(values) _mm256_cvtps_ph(values, 0)
ON_HALVES(cvtph_ps_512, simde__m512, __m256, __m256i, __m128i, _mm256_cvtph_ps)
ON_HALVES(cvtps_ph_512, __m256i, __m128i, simde__m512, __m256, TO_NEAREST_HALF)
ON_HALVES(cvtps_epi32_512, simde__m512i, __m256i, simde__m512, __m256, _mm256_cvtps_epi32)
ON_HALVES(cvtepu16_epi32_512, simde__m512i, __m256i, __m256i, __m128i, _mm256_cvtepu16_epi32)

typedef int32_t sixteen_ints __attribute__((vector_size(64)));
typedef int16_t sixteen_shorts __attribute__((vector_size(32)));
typedef int8_t sixteen_bytes __attribute__((vector_size(16)));

#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(v)                                                                    \
  ((simde__m512i) __builtin_convertvector((sixteen_bytes)(v), sixteen_ints))
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtph_ps cvtph_ps_512
#define _mm512_cvtps_ph(values, mode) cvtps_ph_512(values)
#define _mm512_cvtps_epi32 cvtps_epi32_512
#define _mm512_cvtepu16_epi32 cvtepu16_epi32_512
#define _mm512_cvtepi32_epi16(v)                                                                   \
  ((__m256i) __builtin_convertvector((sixteen_ints)(v), sixteen_shorts))
#define _mm512_cvtepi32_epi8(v)                                                                    \
  ((__m128i) __builtin_convertvector((sixteen_ints)(v), sixteen_bytes))
#undef _mm512_madd_epi16 /* older SIMDe gives this alias the wrong parameters */
#define _mm512_madd_epi16 simde_mm512_madd_epi16
