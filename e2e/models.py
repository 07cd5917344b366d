"""A small random-weight Llama, and the engine flags of the small workload."""

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from kvresume.demo import MODEL as TOKENIZER

# The pool holds two or three of the workload's agents.
ENGINE_FLAGS = [
    *("--enforce-eager", "--dtype", "float32", "--max-model-len", "2048", "--block-size", "128"),
    *("--num-gpu-blocks-override", "33", "--kv-cache-memory-bytes", str(2**30)),
    *("--served-model-name", "tiny"),
]


def build_llama(folder, seed):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
        # With the default range the model repeats one token, which would hide a wrong restore.
        initializer_range=0.1,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
