"""Adds x to the residual in place, normalises the sum, and quantises each row of that to fp8."""

import rocke
from rocke.dsl import In, InOut, Out, f32, fp8, grid, rsqrt
from rocke.parts import quantise, scale_for


@rocke.kernel
def add_rms_norm(x: In["t c"], r: InOut["t c"], w: In["c"], y: Out["t c", fp8], s: Out["t", f32]):
    t = grid("t")
    r[t, :] = h = x[t, :].to(f32) + r[t, :]
    h = h * w[:] * rsqrt((h * h).mean() + 1e-6)
    s[t] = scale = scale_for(abs(h).max(), "fp8")
    y[t, :] = quantise(h, scale, "fp8")
