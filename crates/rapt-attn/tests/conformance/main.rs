//! One suite for every back end: `cpu::`, `simulator::` and, with `--ignored` on a machine that has one, `gpu::`.
//!
//! `RAPT_SEED=n` draws other random cases, `RAPT_CASES=n` draws `n` times as many, and `RAPT_ONLY=seed` runs only
//! the case that a failure printed with that seed. `RAPT_ARCH=sm_86` makes the simulator, or a GPU, that architecture.

mod append;
mod block_masks;
mod buffer;
mod case;
mod data;
mod decoding;
mod deep;
mod families;
mod faults;
mod inference;
mod invariance;
mod merge;
mod modifiers;
mod placement;
mod random;
mod refusals;
mod serving;
mod splits;
mod target;
mod training;
mod variants;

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
            random::every_option_in_training,
            variants::every_variant_with_every_option,
            variants::every_variant_in_training,
            variants::hidden_blocks_are_skipped,
            variants::sinks_of_any_size,
            block_masks::a_block_mask_changes_no_bit,
            block_masks::a_block_mask_of_another_call_is_refused,
            variants::windowed_rows_have_the_same_bits_in_any_call,
            variants::windows_and_chunks_lie_where_documented,
            training::gradients_of_one_tile,
            training::gradients_of_several_tiles,
            training::any_choice_of_gradients,
            training::short_sequences_take_one_launch,
            training::gradients_in_every_order_of_tiles,
            training::narrow_bands_take_one_launch,
            training::gradients_under_sparse_masks,
            training::a_mask_function_serves_all_heads,
            training::a_bias_that_is_not_broadcast_has_no_temporary,
            training::a_broadcast_bias_keeps_its_bits,
            training::exact_sums_keep_their_bits,
            training::the_workspace_is_linear_in_length,
            training::statistics_give_the_lse,
            training::unused_slots_get_gradient_zero,
            training::empty_sequences_and_axes_have_gradients,
            training::rows_that_see_no_key_get_gradient_zero,
            training::nan_gradients_stay_in_their_sequence,
            training::shared_keys_sum_their_gradients,
            training::dout_may_have_any_strides,
            training::a_packed_gradient_is_written_in_place,
            training::bias_gradients_are_summed_along_any_axes,
            training::gradients_of_huge_scores,
            training::gradients_of_very_negative_scores,
            training::gradients_under_the_lowest_float_bias,
            training::gradients_at_unusual_scales,
            training::deterministic_gradients_keep_their_bits,
            training::dropout_keeps_exactly_the_weights_that_core_does,
            training::a_plan_reads_its_seed_afresh,
            deep::float32_at_any_width,
            deep::wide_heads_in_training,
            deep::deep_rows_with_every_option,
            deep::deep_rows_in_empty_sequences,
            deep::deep_rows_skip_hidden_blocks,
            deep::float32_reports_bad_entries,
            deep::float32_of_any_size,
            deep::float32_rows_of_unlike_sizes,
            deep::float32_columns_of_unlike_sizes,
            deep::float32_infinities_and_nan,
            deep::a_lone_float32_value_keeps_its_bits,
            deep::float32_error_does_not_grow_with_length,
            deep::float32_rows_keep_their_bits,
            append::appending_by_lengths,
            append::appending_by_slots,
            append::appending_to_many_sequences,
            append::appending_to_views_of_one_buffer,
            append::appending_reports_bad_entries,
            merge::merging_any_number_of_parts,
            merge::merging_any_types_and_strides,
            merge::merging_extreme_lses,
            merge::merging_keeps_a_nan_lse,
            merge::merging_into_a_part,
            $($own)+
        );
    };
}

/// The tests of paged and latent caches, of batch invariance and of faults in lengths.
macro_rules! inference {
    (#[$attribute:meta] $target:ident) => {
        tests!(#[$attribute] $target:
            inference::pages_of_any_size,
            inference::pages_without_lengths_are_full,
            inference::sequences_may_share_pages,
            inference::a_paged_sequence_grows,
            inference::nan_stays_on_its_pages,
            inference::latent_queries,
            inference::values_inside_the_keys,
            inference::bad_pages_are_reported,
            inference::bad_lengths_are_reported,
            inference::a_plan_explains_itself,
            random::every_option_with_pages,
            serving::a_step_with_a_shared_prefix_and_a_draft_tree,
            invariance::rows_have_the_same_bits_in_any_call,
        );
    };
}

mod cpu {
    inference!(
        #[cfg(test)]
        Cpu
    );
    suite!(#[cfg(test)] Cpu: faults::more_entries_than_a_grid_axis_holds, training::gradients_of_very_many_entries);
    tests!(#[cfg(test)] Cpu:
        variants::traced_operations_match_rust,
    );
}

mod simulator {
    inference!(
        #[cfg(test)]
        Simulator
    );
    suite!(#[cfg(test)] Simulator:
        random::every_tile_class,
        decoding::decoding_shares_keys_in_every_way,
        decoding::decoding_survives_hard_scores,
        decoding::decoding_takes_packed_queries,
        decoding::a_decoded_sequence_is_faulty_as_a_whole,
        splits::packed_heads_of_any_group,
        splits::keys_split_in_every_way,
        splits::hard_scores_survive_splitting,
        splits::variants_survive_splitting,
        variants::bands_and_tables_in_every_tile_class,
        variants::shared_tables_of_any_layout,
        variants::masks_skip_blocks_in_long_sequences,
        splits::invariant_rows_do_not_depend_on_the_tiling,
        splits::a_split_sequence_is_faulty_as_a_whole,
        random::garbage_lengths_stay_in_bounds,
        random::sizes_share_a_few_kernels,
        inference::a_status_lasts_until_it_is_taken,
    );
}

/// What differs between the families. The rest runs as `simulator::` with `RAPT_ARCH` set.
mod ampere {
    tests!(#[cfg(test)] Ampere:
        families::narrow_rows_are_read_where_they_lie,
        random::every_option_with_pages,
        random::garbage_lengths_stay_in_bounds,
        faults::any_strides_and_offsets,
        faults::widths_that_are_not_multiples_of_eight,
        faults::rows_in_no_sequence_are_zero,
        inference::bad_pages_are_reported,
        inference::latent_queries,
        splits::keys_split_in_every_way,
        splits::invariant_rows_do_not_depend_on_the_tiling,
        training::a_broadcast_bias_keeps_its_bits,
        variants::hidden_blocks_are_skipped,
        training::empty_sequences_and_axes_have_gradients,
        variants::every_variant_in_training,
        deep::wide_heads_in_training,
        deep::float32_at_any_width,
        append::appending_to_views_of_one_buffer,
        merge::merging_into_a_part,
    );
}

mod gpu {
    inference!(
        #[ignore = "needs an H100"]
        Gpu
    );
    suite!(#[ignore = "needs an H100"] Gpu:
        random::every_tile_class,
        decoding::decoding_shares_keys_in_every_way,
        decoding::decoding_survives_hard_scores,
        decoding::decoding_takes_packed_queries,
        decoding::a_decoded_sequence_is_faulty_as_a_whole,
        splits::packed_heads_of_any_group,
        splits::keys_split_in_every_way,
        splits::hard_scores_survive_splitting,
        splits::variants_survive_splitting,
        variants::bands_and_tables_in_every_tile_class,
        variants::shared_tables_of_any_layout,
        variants::masks_skip_blocks_in_long_sequences,
        splits::invariant_rows_do_not_depend_on_the_tiling,
        splits::a_split_sequence_is_faulty_as_a_whole,
        random::garbage_lengths_stay_in_bounds,
        random::sizes_share_a_few_kernels,
        inference::a_status_lasts_until_it_is_taken,
        random::large_problems_agree_with_the_cpu,
        faults::more_entries_than_a_grid_axis_holds,
        faults::offsets_past_32_bits,
        training::gradients_of_very_many_entries,
    );
}
