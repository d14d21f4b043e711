"""Every field of the engines' request classes. A field that a release adds must be sorted into these.

Those that change KV are listed by what the adapter makes of them, and the others by what they are for.
"""

VLLM_KV = {
    "the tokens": "prompt_token_ids",
    "spans": """
        prompt_embeds prompt_is_token_ids mm_features modality identifier mm_position offset length
        is_embed
    """,
    "vLLM's identifier of a medium stands for them": "data mm_hash",
    "the identity": "lora_request lora_int_id lora_path cache_salt",
    "a gap, if KV of the former weights is read": "load_inplace",
}
VLLM_OTHER = {
    "names, routing and scheduling": """
        request_id client_index arrival_time priority trace_headers resumable session_id abort_immediately
        kv_hints data_parallel_rank current_wave external_req_id skip_reading_prefix_cache extra_args
    """,
    "vLLM's own keys, which are what is being checked": "block_hasher block_hashes lora_name",
    "which tokens are sampled; the log has those": """
        sampling_params reasoning_ended reasoning_parser_kwargs max_tokens n presence_penalty
        frequency_penalty repetition_penalty temperature watermarking top_p top_k min_p seed stop
        stop_token_ids ignore_eos min_tokens _eos_token_id _all_stop_token_ids _watermarking_skipped
        _stop_token_ids_set structured_outputs logit_bias allowed_token_ids bad_words _bad_words_token_ids
        thinking_token_budget repetition_detection trace_decode_token_ids
    """,
    "what the reply holds": """
        logprobs prompt_logprobs prompt_logprob_token_ids prompt_logprob_start logprob_token_ids
        flat_logprobs detokenize skip_special_tokens spaces_between_special_tokens
        include_stop_str_in_output output_kind stream_interval skip_clone output_text_buffer_length
        _detokenize_logprobs routed_experts_prompt_start pooling_params use_activation dimensions
        step_tag_id returned_token_ids task requires_token_ids late_interaction_params
        late_chunking_params
    """,
    "token types, for encoders that have no KV cache": "extra_kwargs",
    "how an adapter's files are read, once for its id": """
        base_model_name is_3d_lora_weight tensorizer_config_dict
    """,
    "how a medium travels": """
        skip_mm_cache is_metadata_only encoder_input_is_fallback shm_encoder_input_source
    """,
}

SGLANG_KV = {
    "the tokens": "input_ids origin_input_ids token_ids limit",
    "SGLang makes the tokens from them": """
        input_text origin_input_text origin_input_ids_unpadded session session_params id offset replace
        drop_previous_output
    """,
    "the identity": "lora_id extra_key cache_salt request_cache_salt decision_layout",
    "spans": """
        mm_inputs media_identity input_embeds positional_embed_overrides token_type_ids
        multi_item_delimiter_indices bidir_prefix_len
    """,
    "a gap, since such batches are not followed": "dllm_config beam_width",
}
SGLANG_OTHER = {
    "names, routing and scheduling": """
        rid bootstrap_host bootstrap_port bootstrap_room bootstrap_pair_key decode_tp_size disagg_mode
        routed_dp_rank disagg_prefill_dp_rank kv_hints priority metrics_collector routing_key
        http_worker_ipc time_stats session_id share_history no_logs pp_prefetch_ticketed lora_name
        external_cache_hit_length external_cache_store_start is_bigram
    """,
    "which tokens are sampled; the log has those": """
        sampling_params custom_logit_processor require_reasoning eos_token_ids vocab_size filler_seed
        max_new_tokens stop stop_token_ids stop_regex temperature top_p top_k min_p frequency_penalty
        presence_penalty repetition_penalty min_new_tokens n json_schema regex ebnf structural_tag
        ignore_eos logit_bias sampling_seed custom_params watermark stop_strs stop_regex_strs
        stop_str_max_len stop_regex_max_len is_normalized ebnf_full_assistant
    """,
    "what the reply holds": """
        return_logprob top_logprobs_num token_ids_logprob token_ids_logprob_rows logprob_start_len
        return_sampling_mask sampling_logprobs_mode return_flat_raw_top_logprobs stream stream_interval
        return_hidden_states return_routed_experts routed_experts_start_len return_indexer_topk dimensions
        encoding_format return_pooled_hidden_states token_indices_to_pool skip_special_tokens
        spaces_between_special_tokens no_stop_trim return_bytes return_entropy
    """,
    "how a medium travels": "need_wait_for_mm_inputs num_items_assigned encoder_urls mm_routing_labels",
}


def unsorted(classes, *groups):
    """The fields of `classes` that are in none of the groups."""
    known = {field for group in groups for fields in group.values() for field in fields.split()}
    return [f"{name}.{field}" for name, fields in classes.items() for field in fields if field not in known]
