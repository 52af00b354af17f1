//! One suite for every back end: `cpu::`, `simulator::` and, with `--ignored` on a machine that has one, `gpu::`.
//!
//! `RAPT_SEED=n` draws other random cases, `RAPT_CASES=n` draws `n` times as many, and `RAPT_ONLY=seed` runs only
//! the case that a failure printed with that seed.

mod buffer;
mod case;
mod data;
mod faults;
mod random;
mod refusals;
mod target;

/// Makes a test of each function that takes a [`target::Target`].
macro_rules! tests {
    (#[$attribute:meta] $target:ident: $($module:ident::$test:ident),+ $(,)?) => {$(
        #[test]
        #[$attribute]
        fn $test() {
            crate::$module::$test(crate::target::Target::$target);
        }
    )+};
}

/// The tests that every target takes, followed by its own.
macro_rules! suite {
    (#[$attribute:meta] $target:ident: $($own:tt)+) => {
        tests!(#[$attribute] $target:
            random::every_width,
            random::every_option,
            faults::one_tile,
            faults::unused_cache_slots_are_not_read,
            faults::nan_stays_in_its_sequence,
            faults::rows_in_no_sequence_are_zero,
            faults::empty_sequences,
            faults::empty_axes,
            faults::rows_that_see_no_key,
            faults::any_strides_and_offsets,
            faults::widths_that_are_not_multiples_of_eight,
            faults::float32_bias_of_zero_and_minus_infinity,
            faults::float32_output_is_not_rounded,
            faults::huge_scores,
            faults::very_negative_scores,
            faults::lowest_float_bias,
            faults::unusual_scales,
            faults::huge_values_under_a_rising_maximum,
            faults::rows_keep_their_bits,
            faults::repeated_runs_give_the_same_bits,
            $($own)+
        );
    };
}

mod cpu {
    suite!(#[cfg(test)] Cpu: faults::more_entries_than_a_grid_axis_holds);
}

mod simulator {
    suite!(#[cfg(test)] Simulator:
        random::every_tile_class,
        random::garbage_lengths_stay_in_bounds,
        random::sizes_share_a_few_kernels,
    );
}

mod gpu {
    suite!(#[ignore = "needs an H100"] Gpu:
        random::every_tile_class,
        random::garbage_lengths_stay_in_bounds,
        random::sizes_share_a_few_kernels,
        random::large_problems_agree_with_the_cpu,
        faults::more_entries_than_a_grid_axis_holds,
        faults::offsets_past_32_bits,
    );
}
