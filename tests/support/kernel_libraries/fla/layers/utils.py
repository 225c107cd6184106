"""What fla's layers do about padding and caches."""

from flash_attn.bert_padding import pad_input, unpad_input


def unpad_hidden_states(hidden_states, cu_seqlens, attention_mask, q_len):
    if cu_seqlens is not None or attention_mask is None:
        return hidden_states, None, cu_seqlens
    tokens, indices, edges, _ = unpad_input(hidden_states, attention_mask[:, -q_len:])
    return tokens[None], indices, edges


def repad_hidden_states(hidden_states, indices, batch_size, q_len):
    return hidden_states if indices is None else pad_input(hidden_states[0], indices, batch_size, q_len)


def update_layer_cache(module, past_key_values, **states):
    if past_key_values is not None:
        past_key_values.update(states)
