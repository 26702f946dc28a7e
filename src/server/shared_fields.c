/* The fields that several APIs share: OpenAI's, and the extensions of llama.cpp, vLLM, SGLang,
 * Ollama, OpenRouter and Z.ai. */
#include "server/fields.h"

#define EFFORTS "none minimal low medium high xhigh max"

const field_rule sampling_fields[] = {
    {HONOURED, .names = "model"},
    {HONOURED, "stream ignore_eos do_sample", .type = VALUE_BOOLEAN},
    {HONOURED,
     "max_output_tokens max_completion_tokens max_tokens n_predict num_predict max_new_tokens",
     .type = VALUE_INTEGER, 1, INT32_MAX, .key = "max_tokens", .neutral = "-1"},
    {HONOURED, "min_tokens min_new_tokens", .type = VALUE_INTEGER, 0, INT32_MAX,
     .key = "min_tokens"},
    {HONOURED, "stop stop_sequences", .key = "stop", .neutral = "\"\", []"},
    {HONOURED, "temperature", .type = VALUE_NUMBER, 0, 1000},
    {HONOURED, "top_p min_p", .type = VALUE_NUMBER, 0, 1},
    {HONOURED, "top_k repeat_last_n", .type = VALUE_INTEGER, -1, INT32_MAX},
    {HONOURED, "seed", .neutral = "-1"},
    {HONOURED, "frequency_penalty presence_penalty", .type = VALUE_NUMBER, -2, 2},
    {HONOURED, "repetition_penalty repeat_penalty", .type = VALUE_NUMBER, 0.01, 100,
     .neutral = "0, 1"},
    {HONOURED, "logit_bias", .type = VALUE_OBJECT, .neutral = "[]"},
    {HONOURED, "cache_salt", .type = VALUE_STRING, .neutral = "\"\""},

    /* A request may have one of these constraints; parameters.c gives each its syntax. */
    {HONOURED, "response_format", .type = VALUE_OBJECT, .neutral = "{}, {\"type\": \"text\"}"},
    {HONOURED, .names = "json_schema guided_json structured_outputs.json"},
    {HONOURED, "structured_outputs.json_object", .type = VALUE_BOOLEAN, .neutral = "false"},
    {HONOURED, "guided_choice structured_outputs.choice", .type = VALUE_LIST, .neutral = "[]"},
    {HONOURED,
     "guided_regex structured_outputs.regex regex "
     "grammar guided_grammar structured_outputs.grammar ebnf",
     .type = VALUE_STRING, .neutral = "\"\""},

    {REFUSED, "best_of typical_p typ_p tfs_z tfs", .neutral = "1"},
    {REFUSED,
     "mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range top_a n_probs n_indent "
     "no_repeat_ngram_size epsilon_cutoff eta_cutoff smoothing_factor",
     .neutral = "0"},
    {REFUSED, "top_n_sigma adaptive_target t_max_predict_ms truncate_prompt_tokens",
     .neutral = "0, -1"},
    {REFUSED, "min_keep", .neutral = "0, 1"},
    {REFUSED,
     "echo use_beam_search include_stop_str_in_output grammar_lazy post_sampling_probs "
     "return_tokens return_token_ids return_tokens_as_token_ids return_prompt_text "
     "no_stop_trim return_hidden_states return_routed_experts return_prompt_token_ids "
     "return_meta_info watermarking raw enable_search prompt_cache_options.prewarm",
     .neutral = "false"},
    {REFUSED,
     "stop_token_ids allowed_token_ids logprob_token_ids bad_words logits_processors "
     "samplers lora response_fields stop_regex lora_path custom_logit_processor input_ids "
     "banned_strings context images plugins template extra_key",
     .neutral = "[], \"\""},
    {REFUSED, "vllm_xargs repetition_detection custom_params session_params", .neutral = "{}"},
    {REFUSED, "options extra_body", .neutral = "{}", .hint = "give its members as fields"},
    {REFUSED, "format", .neutral = "\"\"", .hint = "use response_format"},
    {REFUSED, .names = "prompt_logprobs prompt_embeds moderation structural_tag "
                       "structured_outputs.structural_tag structured_outputs.whitespace_pattern "
                       "guided_whitespace_pattern watermark preset search_parameters"},
    {REFUSED,
     "structured_outputs.disable_any_whitespace "
     "structured_outputs.disable_additional_properties",
     .neutral = "false"},

    {IGNORED,
     .names = "user metadata store service_tier safety_identifier priority request_id session_id "
              "prediction prompt_cache_key prompt_cache_retention prompt_cache_options.mode "
              "prompt_cache_options.ttl cache_control rid trace provider models route keep_alive "
              "n_cache_reuse backend_sampling "
              "cache_prompt id_slot n_keep n_discard stream_interval return_progress "
              "stream_options.include_obfuscation guided_decoding_backend "
              "structured_outputs.disable_fallback add_special_tokens skip_special_tokens "
              "spaces_between_special_tokens"},
    /* A prompt that is too long is refused whatever these say. */
    {IGNORED, .names = "truncation truncate transforms shift num_ctx"},
    /* These only tune what is refused above. */
    {IGNORED,
     .names = "mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n "
              "dry_sequence_breakers xtc_threshold dynatemp_exponent adaptive_decay length_penalty "
              "grammar_triggers truncation_side"},
    {0}};

const field_rule conversation_fields[] = {
    {HONOURED, "tools", .type = VALUE_LIST, .key = "given_tools"},
    {HONOURED, "tool_choice", .key = "given_choice"},
    {HONOURED, "parallel_tool_calls add_generation_prompt continue_final_message",
     .type = VALUE_BOOLEAN},
    {HONOURED, "chat_template_kwargs.reasoning_effort reasoning_effort reasoning.effort",
     .type = VALUE_WORD, .words = EFFORTS, .key = "reasoning_effort"},
    {HONOURED, "thinking.type", .type = VALUE_WORD,
     .words = "enabled adaptive between_tools disabled"},
    {HONOURED,
     "chat_template_kwargs.enable_thinking chat_template_kwargs.thinking "
     "enable_thinking reasoning.enabled think",
     .type = VALUE_BOOLEAN, .key = "enable_thinking"},
    {HONOURED, "chat_template_kwargs.clear_thinking thinking.clear_thinking clear_thinking",
     .type = VALUE_BOOLEAN, .key = "clear_thinking"},
    {HONOURED,
     "thinking.budget_tokens thinking_budget thinking_budget_tokens "
     "thinking_token_budget reasoning_budget reasoning_budget_tokens reasoning.max_tokens "
     "chat_template_kwargs.thinking_budget",
     .type = VALUE_INTEGER, -1, INT32_MAX, .key = "thinking_budget"},
    {HONOURED, "verbosity text.verbosity", .type = VALUE_WORD, .words = "low medium high",
     .key = "verbosity"},

    {REFUSED, "include_reasoning separate_reasoning parse_tool_calls", .neutral = "true"},
    {REFUSED, "reasoning.exclude", .neutral = "false"},
    {REFUSED, "reasoning_format", .neutral = "\"auto\", \"deepseek\""},
    {REFUSED, "generation_prompt reasoning_budget_message reasoning.experimental",
     .neutral = "\"\", {}"},
    {REFUSED, "documents", .neutral = "[]", .hint = "put their text in a message"},
    {REFUSED, "chat_template", .neutral = "\"\"", .hint = "choose one with --format"},

    /* Reasoning is always returned whole, and a call's arguments are always streamed. */
    {IGNORED, .names = "reasoning.summary reasoning.generate_summary thinking.display tool_stream "
                       "stream_reasoning"},
    {0}};

const field_rule foreign_fields[] = {
    {REFUSED, "n", .neutral = "1"},
    {REFUSED, "logprobs top_logprobs", .neutral = "false, 0"},
    {REFUSED, "tool_choice function_call", .neutral = "\"none\", \"auto\""},
    {REFUSED,
     "system instructions suffix tools functions mcp_servers output_format output_config.format "
     "output_config.effort text.format previous_response_id conversation",
     .neutral = "\"\", []"},
    {REFUSED, "modalities", .neutral = "[\"text\"], []"},
    {REFUSED, .names = "audio web_search_options"},
    {0}};
