/* The intrinsics of the x86 instruction set that is being compiled.
 *
 * GCC's <immintrin.h> parses those of every extension, which would take a sixth of the whole build.
 * So for the versions whose headers are known, this includes only the parts that are used. */
#pragma once

#if defined(__clang__) || __GNUC__ > 15 || defined(_IMMINTRIN_H_INCLUDED)
#include <immintrin.h>
#else
#define _IMMINTRIN_H_INCLUDED /* the parts refuse to be included without it */
// clang-format off
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#ifdef __AVXVNNI__
#include <avxvnniintrin.h>
#endif
#ifdef __AVX512F__
#include <avx512fintrin.h>
#include <avx512vlintrin.h>
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#endif
#ifdef __AVX512VNNI__
#include <avx512vnniintrin.h>
#endif
// clang-format on
#endif
