// erf and erfc. tools/fit_error_function.py made the coefficients. A Single is a float, or vectors of them.
#pragma once
#include "transcendental.h"

namespace convdrop {

// erf(x) / x - 1, from the square of an x within 1 of zero.
template <class Single>
CONVDROP_INLINE Single single_erf_near_zero(Single square) {
    return polynomial(square, 0.128379166, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686429, 7.87587506e-05);
}
CONVDROP_INLINE float erf_near_zero(float square) { return single_erf_near_zero(square); }
CONVDROP_INLINE double erf_near_zero(double square) {
    return polynomial(square, 0.12837916709551259, -0.37612638903183748, 0.11283791670954879, -0.026866170645076792,
                      0.0052239776248180145, -0.000854832698083379, 0.0001205533111164271, -1.4925595266831182e-05,
                      1.6461000484121368e-06, -1.6350312701054695e-07, 1.4659775274047436e-08, -1.1372848856791674e-09,
                      5.9571761477489113e-11);
}

// (1 + 2 x) exp(x^2) erfc(x) - 1, which is nearly flat in t = (x - 3) / (x + 3).
template <class Single>
CONVDROP_INLINE Single single_erfc_tail(Single t) {
    return polynomial(t, 0.253008059, -0.135621156, -0.047562373, 0.129646858, -0.119270944, 0.0682927481, -0.023800059, 0.00257290446,
                      0.00200978233, -0.000775897423, -0.000269006802);
}
CONVDROP_INLINE float erfc_tail(float t) { return single_erfc_tail(t); }
CONVDROP_INLINE double erfc_tail(double t) {
    return polynomial(t, 0.25300805826972966, -0.13562110612458109, -0.047562294353453063, 0.12964515870275026, -0.11927366341516857,
                      0.068308027344406039, -0.023770514921937647, 0.002529391807900063, 0.0018886903981696801, -0.000779832185525928,
                      -0.00010516006241299548, 0.0001250987929274765, 4.9505523496346669e-06, -2.0098253837625926e-05,
                      -7.3416316546683903e-07, 3.4661596712796173e-06, 3.6066863475424126e-07, -6.0565863893376591e-07,
                      -1.4410354379681688e-07, 8.9774806116085037e-08, 4.1134756392158016e-08, -5.7565039961475078e-09,
                      -6.4678444557829872e-09, -1.0672595214976916e-09);
}

// erfc of x >= 0, whose square is given apart: the result is far more sensitive to that.
template <class T>
CONVDROP_INLINE T erfc_of_positive(T x, Wide<T> square) {
    constexpr T kLargest = sizeof(T) == 4 ? 11 : 28;
    T bounded = x > kLargest ? kLargest : x;
    Exponential<T> decay = exponential_parts(Wide<T>{-square.high, -square.low});
    Wide<T> mantissa = plus_one(decay.excess);
    T tail = erfc_tail(fused(T(2), bounded / (bounded + 3), T(-1)));
    Wide<T> product = ordered_sum(mantissa.high, fused(mantissa.high, tail, mantissa.low));
    return times_power_of_two(rounded(quotient(product, exact_sum(T(1), 2 * bounded))), decay.power);
}

template <class T>
CONVDROP_INLINE T complementary_error(T x) {
    T tail = erfc_of_positive(magnitude(x), exact_product(x, x));
    return x < 0 ? 2 - tail : tail;
}

template <class T>
CONVDROP_INLINE T error_function(T x) {
    T far = with_sign(1 - erfc_of_positive(magnitude(x), exact_product(x, x)), x);
    return magnitude(x) < 1 ? fused(x, erf_near_zero(x * x), x) : far;
}

// The standard normal distribution function.
template <class T>
CONVDROP_INLINE T normal_cdf(T x) {
    T tail = T(0.5) * erfc_of_positive(magnitude(x) * T(0.7071067811865476), exact_product(T(0.5) * x, x));
    return x < 0 ? tail : 1 - tail;
}

}  // namespace convdrop
