// What WGSL lacks, or allows to be rough: its sin need only have 11 bits, and its pow has no negative
// bases. Each function starts a line with `fn`, and a kernel gets those that it mentions.
//
// WGSL also lets a compiler reorder arithmetic, and assume that nothing is NaN or infinite. So those
// are told by their bits, and a value that must be just as written passes through `opaque`.

fn opaque(x: f32) -> f32 { return from_bits(bitcast<u32>(x)); }

// Unlike | and ^, an addition cannot be seen through when it is done twice.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits + zero()); }

fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn is_nan(x: f32) -> bool { return magnitude(x) > 0x7f800000u; }

fn is_finite(x: f32) -> bool { return magnitude(x) < 0x7f800000u; }

fn are_numbers(x: f32, y: f32) -> bool { return max(magnitude(x), magnitude(y)) <= 0x7f800000u; }

fn is_equal(x: f32, y: f32) -> bool { return (x == y) & are_numbers(x, y); }

fn is_less(x: f32, y: f32) -> bool { return (x < y) & are_numbers(x, y); }

fn is_at_most(x: f32, y: f32) -> bool { return (x <= y) & are_numbers(x, y); }

fn negated(x: f32) -> f32 { return from_bits(bitcast<u32>(x) ^ 0x80000000u); }

fn nan_if(condition: bool, x: f32) -> f32 {
  return bitcast<f32>(select(bitcast<u32>(x), 0x7fc00000u, condition));
}

fn with_sign_of(x: f32, size: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(size) ^ (bitcast<u32>(x) & 0x80000000u));
}

// Two such halves have an exact product.
fn upper_half(x: f32) -> f32 { return from_bits(bitcast<u32>(x) & 0xfffff000u); }

// In two steps, since the power of two may itself be out of range.
fn scaled(x: f32, exponent: i32) -> f32 {
  let first = exponent >> 1u;
  let halfway = opaque(x * bitcast<f32>((first + 127) << 23u));
  return opaque(halfway * bitcast<f32>((exponent - first + 127) << 23u));
}

// A GPU multiplies by the reciprocal, which underflows for a huge divisor, and is a few bits off.
fn quotient(x: f32, y: f32) -> f32 {
  let scale = select(1.0f, 0.25f, magnitude(y) > 0x7e000000u);
  let top = opaque(x * scale);
  let bottom = opaque(opaque(y * scale));  // Or x / x would be taken for 1.
  let rough = opaque(top / bottom);
  let better = opaque(rough + opaque(fma(-rough, bottom, top)) / bottom);
  return select(rough, better, is_finite(better) & (magnitude(rough) != 0u));
}

// Long division of the significands, which is exact.
fn float_remainder(x: f32, y: f32) -> f32 {
  let top = magnitude(x);
  let bottom = magnitude(y);
  if (!is_finite(x) | is_nan(y) | (bottom == 0u)) { return nan_if(true, x); }
  if (top < bottom) { return x; }
  let high = max(top >> 23u, 1u);
  let low = max(bottom >> 23u, 1u);
  let divisor = bottom - ((low - 1u) << 23u);
  var rest = (top - ((high - 1u) << 23u)) % divisor;
  for (var left = high - low; left > 0u; left -= min(left, 8u)) {
    rest = (rest << min(left, 8u)) % divisor;
  }
  return with_sign_of(x, scaled(f32(rest), i32(low) - 150));
}

// The exponential of a sum below 150. The first part of log(2) has so few bits that n times it is exact.
fn exp_of_sum(large: f32, small: f32) -> f32 {
  let n = round((large + small) * 1.442695041f);
  let r = opaque(large - n * 0.693359375f) + opaque(small + n * 2.12194440e-4f);
  let tail = fma(fma(fma(r, 1.0f / 5040, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24);
  return scaled(fma(fma(fma(fma(tail, r, 1.0f / 6), r, 0.5f), r, 1.0f), r, 1.0f), i32(n));
}

fn precise_exp(x: f32) -> f32 {
  let limited = with_sign_of(x, bitcast<f32>(min(magnitude(x), 0x43000000u)));  // To 128.
  return nan_if(is_nan(x), exp_of_sum(limited, 0.0f));
}

// A significand between the square roots of a half and of two, and its exponent.
fn near_one(x: f32) -> vec2<f32> {
  let is_subnormal = magnitude(x) < 0x800000u;
  let bits = bitcast<i32>(select(abs(x), f32(magnitude(x)), is_subnormal));
  let exponent = (bits - 0x3f3504f3) >> 23u;
  return vec2(bitcast<f32>(bits - (exponent << 23u)), f32(exponent - select(0, 149, is_subnormal)));
}

// With s = (m - 1) / (m + 1), log(m) is s * (2 + this).
fn log_series(s: f32) -> f32 {
  let z = s * s;
  return z * fma(fma(fma(fma(z, 2.0f / 11, 2.0f / 9), z, 2.0f / 7), z, 0.4f), z, 2.0f / 3);
}

fn precise_log(x: f32) -> f32 {
  let parts = near_one(x);
  let f = opaque(parts.x - 1.0f);
  let s = f / (2.0f + f);
  let rest = opaque(f - opaque(s * (f - log_series(s)) + parts.y * 2.12194440e-4f));
  let usual = select(x, fma(parts.y, 0.693359375f, rest), is_finite(x));
  return select(nan_if(bitcast<i32>(x) < 0, usual), from_bits(0xff800000u), magnitude(x) == 0u);
}

// The logarithm of the size, as an upper half and the rest: about 30 bits between them.
fn long_log(x: f32) -> vec2<f32> {
  let parts = near_one(x);
  let f = opaque(parts.x - 1.0f);
  let sum = parts.x + 1.0f;
  let sum_high = upper_half(sum);
  let sum_low = opaque(parts.x - opaque(sum_high - 1.0f));
  let s_high = upper_half(f / sum);
  let s_low = opaque(opaque(f - s_high * sum_high) - s_high * sum_low) / sum;
  let s = opaque(s_high + s_low);
  let whole = parts.y * 0.693359375f;
  let rest = opaque(2.0f * s_low + s * log_series(s) - parts.y * 2.12194440e-4f);
  let high = upper_half(whole + 2.0f * s_high + rest);
  return vec2(high, opaque(opaque(opaque(whole - high) + 2.0f * s_high) + rest));
}

fn precise_power(x: f32, y: f32) -> f32 {
  if ((magnitude(y) == 0u) | (bitcast<u32>(x) == 0x3f800000u)) { return 1.0f; }
  let limited = with_sign_of(y, bitcast<f32>(min(magnitude(y), 0x60000000u)));  // Even, and finite.
  let logarithm = long_log(x);
  let y_high = upper_half(limited);
  let large = opaque(y_high * logarithm.x);
  let small = opaque(opaque(limited - y_high) * logarithm.x + limited * logarithm.y);
  var size = exp_of_sum(large, small);
  if ((abs(large) > 128.0f) | (magnitude(x) == 0u) | !is_finite(x)) {
    let grows = (magnitude(x) > 0x3f800000u) == (bitcast<i32>(y) > 0);
    size = from_bits(select(0u, 0x7f800000u, grows));
  }
  let is_whole = floor(limited) == limited;
  let is_odd = is_whole & (floor(0.5f * limited) != 0.5f * limited);
  let has_none = !is_whole & (x < 0.0f) & is_finite(x);
  return nan_if(has_none | is_nan(x) | is_nan(y), select(size, with_sign_of(x, size), is_odd));
}

fn upper_product(a: u32, b: u32) -> u32 {
  let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

// 32 bits of 2 / pi, counted from 32 places before the point.
fn bits_of_two_over_pi(first: u32) -> u32 {
  var words = array(
    0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu
  );
  let shift = first & 31u;
  return (words[first >> 5u] << shift) | ((words[(first >> 5u) + 1u] >> 1u) >> (31u - shift));
}

// The sine of |x| plus some quarter turns. Payne and Hanek's reduction drops the whole ones.
fn sine_after(x: f32, quarters: u32) -> f32 {
  var quadrant = quarters;
  var r = abs(x);
  if (magnitude(x) > 0x3f490fdbu) {
    let significand = (magnitude(x) & 0x7fffffu) | 0x800000u;
    let first = (magnitude(x) >> 23u) - 120u;
    let middle = bits_of_two_over_pi(first + 32u);
    let carried = upper_product(significand, bits_of_two_over_pi(first + 64u));
    let low = significand * middle + carried;
    let high = significand * bits_of_two_over_pi(first) + upper_product(significand, middle)
      + u32(low < carried) + (low >> 31u);
    let whole = (high + 0x20000000u) >> 30u;
    let part = f32(bitcast<i32>(high - (whole << 30u))) + f32(bitcast<i32>(low)) * 0x1p-32f;
    quadrant += whole;
    r = opaque(part) * (1.570796327f * 0x1p-30f);
  }
  let z = r * r;
  let odd = fma(fma(fma(z, 1.0f / 362880, -1.0f / 5040), z, 1.0f / 120), z, -1.0f / 6);
  let even = fma(fma(fma(z, -1.0f / 3628800, 1.0f / 40320), z, -1.0f / 720), z, 1.0f / 24);
  let size = select(fma(r * z, odd, r), fma(fma(even, z, -0.5f), z, 1.0f), (quadrant & 1u) == 1u);
  return nan_if(!is_finite(x), select(size, -size, (quadrant & 2u) == 2u));
}

fn precise_sin(x: f32) -> f32 { return with_sign_of(x, sine_after(x, 0u)); }

fn precise_cos(x: f32) -> f32 { return sine_after(x, 1u); }

fn precise_tanh(x: f32) -> f32 {
  let z = x * x;
  let tail = fma(fma(fma(z, -1.455834e-3f, 3.592128e-3f), z, -8.863236e-3f), z, 62.0f / 2835);
  let series = fma(fma(fma(tail, z, -17.0f / 315), z, 2.0f / 15), z, -1.0f / 3);
  let decay = precise_exp(-2.0f * abs(x));
  let size = select((1.0f - decay) / (1.0f + decay), fma(abs(x) * z, series, abs(x)), z < 0.25f);
  return nan_if(is_nan(x), with_sign_of(x, size));
}

// Fits of erf(x) / x below 1, and of log(erfc(x)) from there to 4, where erf has rounded to 1.
fn precise_erf(x: f32) -> f32 {
  let z = x * x;
  let inner = fma(fma(fma(z, 7.875875e-5f, -8.0168643e-4f), z, 5.1890872e-3f), z, -0.026854211f);
  let near = abs(x) * fma(fma(fma(inner, z, 0.11283594f), z, -0.37612626f), z, 1.1283791f);
  let t = bitcast<f32>(min(magnitude(x), 0x40800000u)) - 1.0f;
  let outer = fma(fma(fma(t, 1.654037e-4f, -1.743267e-3f), t, 9.76861e-3f), t, -0.04142086f);
  let far = 1.0f - exp(fma(fma(fma(outer, t, -0.84314126f), t, -2.6389644f), t, -1.8496056f));
  return nan_if(is_nan(x), with_sign_of(x, select(far, near, magnitude(x) < 0x3f800000u)));
}

fn precise_arctan2(y: f32, x: f32) -> f32 {
  let least = min(magnitude(x), magnitude(y));
  let most = max(magnitude(x), magnitude(y));
  let usual = quotient(bitcast<f32>(least), bitcast<f32>(most));
  let ratio = select(select(usual, 1.0f, least == most), 0.0f, least == 0u);
  let is_steep = ratio > 0.41421356f;  // Then turn back by an eighth.
  let t = select(ratio, opaque(ratio - 1.0f) / (ratio + 1.0f), is_steep);
  var series = 0.0f;
  for (var power = 17.0f; power > 0.0f; power -= 2.0f) { series = 1.0f / power - t * t * series; }
  var angle = opaque(t * series + select(0.0f, 0.785398163f, is_steep));
  angle = select(angle, opaque(1.570796327f - angle), magnitude(y) > magnitude(x));
  angle = select(angle, opaque(3.141592654f - angle), bitcast<i32>(x) < 0);
  return nan_if(is_nan(x) | is_nan(y), with_sign_of(y, angle));
}

fn unpack_float16(bits: u32) -> f32 {
  let size = bits & 0x7fffu;
  let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
  let wide = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
  return bitcast<f32>(wide | ((bits & 0x8000u) << 16u));
}

// To the nearest, and from a tie to the even one. Adding a half does that for a subnormal result.
fn pack_float16(x: f32) -> u32 {
  let size = magnitude(x);
  let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let subnormal = bitcast<u32>(abs(x) + 0.5f) - 0x3f000000u;
  let bits = select(select(normal, subnormal, size < 0x38800000u), 0x7e00u, is_nan(x));
  return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}
