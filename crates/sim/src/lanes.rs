//! One value for each thread of a warp.

pub const WARP: usize = 32;

pub type Lanes<T> = [T; WARP];

/// One bit for each lane.
pub type Mask = u32;

pub const ALL: Mask = Mask::MAX;

/// A plain loop, which vectorises more reliably than `array::from_fn`.
#[inline(always)]
pub fn lanewise<T: Copy + Default>(value: impl Fn(usize) -> T) -> Lanes<T> {
    let mut lanes = [T::default(); WARP];
    for (lane, slot) in lanes.iter_mut().enumerate() {
        *slot = value(lane);
    }
    lanes
}

#[inline(always)]
pub fn mask_where(holds: impl Fn(usize) -> bool) -> Mask {
    (0..WARP).fold(0, |mask, lane| mask | Mask::from(holds(lane)) << lane)
}

#[inline(always)]
pub fn contains(mask: Mask, lane: usize) -> bool {
    mask & (1 << lane) != 0
}

pub fn first(mask: Mask) -> usize {
    mask.trailing_zeros() as usize
}

pub fn each(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first(mask))?;
        mask &= mask - 1;
        Some(lane)
    })
}
