fn softplus(x: f32) -> f32 {
    let odds = decays(vec4(-abs(x))).x;
    // `log` is coarse near 1, and an error in a decay compounds.
    let series = odds * (1.0 - odds * (0.5 - odds * (1.0 / 3.0 - 0.25 * odds)));
    return max(x, 0.0) + select(log(1.0 + odds), series, odds < 0.03);
}
