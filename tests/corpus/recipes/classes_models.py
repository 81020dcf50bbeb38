"""A tiny random model of every class that transformers 4 had for Flax or TensorFlow. Needs torch and transformers 5.27.

Run as: classes_models.py WORK [WORD…]. Each model goes to WORK/CASE/hf, with an input and its output in WORK/CASE/io.npz.
"""
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

TOKENS = dict(vocab_size=50, pad_token_id=0, bos_token_id=1, eos_token_id=2)
ENCODER = dict(hidden_size=12, num_hidden_layers=2, num_attention_heads=3, intermediate_size=20)
BERT = dict(ENCODER, **TOKENS, max_position_embeddings=17, type_vocab_size=5)
ROBERTA = dict(BERT, pad_token_id=1, bos_token_id=0)  # TensorFlow's class counts positions from this padding
DISTILBERT = dict(TOKENS, dim=12, n_layers=2, n_heads=3, hidden_dim=20, max_position_embeddings=17)
GPT2 = dict(TOKENS, n_embd=12, n_layer=2, n_head=3, n_positions=17, n_inner=20)
T5 = dict(vocab_size=50, d_model=12, d_kv=5, d_ff=20, num_heads=3, num_layers=2, num_decoder_layers=3,
          relative_attention_num_buckets=10, decoder_start_token_id=0)
T5_1_1 = dict(T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
VIT = dict(ENCODER, image_size=15, patch_size=5)
WHISPER = dict(TOKENS, d_model=12, encoder_layers=2, decoder_layers=3, encoder_attention_heads=3, decoder_attention_heads=2,
               encoder_ffn_dim=20, decoder_ffn_dim=22, num_mel_bins=5, max_source_positions=9, max_target_positions=17,
               decoder_start_token_id=1, begin_suppress_tokens=None, classifier_proj_size=11)
LLAMA = dict(ENCODER, **TOKENS, num_key_value_heads=1, max_position_embeddings=17)
HEADS = ["Model", "ForMaskedLM", "ForMultipleChoice", "ForQuestionAnswering", "ForSequenceClassification",
         "ForTokenClassification"]

# A case is a class, and after a dash what sets it apart.
CASES = {
    **{"Bert" + head: BERT for head in [*HEADS, "ForPreTraining", "ForNextSentencePrediction"]},
    "BertLMHeadModel": dict(BERT, is_decoder=True),
    "BertLMHeadModel-cross": dict(BERT, is_decoder=True, add_cross_attention=True),
    "BertForMaskedLM-untied": dict(BERT, tie_word_embeddings=False),
    **{family + head: ROBERTA for family in ("Roberta", "XLMRoberta") for head in HEADS},
    **{family + "ForCausalLM": dict(ROBERTA, is_decoder=True) for family in ("Roberta", "XLMRoberta")},
    "RobertaForMaskedLM-untied": dict(ROBERTA, tie_word_embeddings=False),
    **{"DistilBert" + head: DISTILBERT for head in HEADS},
    "DistilBertForMaskedLM-untied": dict(DISTILBERT, tie_word_embeddings=False),
    "DistilBertModel-sinusoidal": dict(DISTILBERT, sinusoidal_pos_embds=True),
    **{"GPT2" + head: GPT2 for head in ["Model", "LMHeadModel", "DoubleHeadsModel", "ForSequenceClassification"]},
    "GPT2LMHeadModel-untied": dict(GPT2, tie_word_embeddings=False),
    "GPT2LMHeadModel-cross": dict(GPT2, add_cross_attention=True),
    **{"T5" + head: T5 for head in ["Model", "ForConditionalGeneration", "EncoderModel"]},
    "T5ForConditionalGeneration-1.1": T5_1_1,
    "T5ForConditionalGeneration-gated": dict(T5, feed_forward_proj="gated-gelu"),
    "T5EncoderModel-1.1": T5_1_1,
    "MT5ForConditionalGeneration": T5_1_1,
    "UMT5ForConditionalGeneration": dict(T5_1_1, num_decoder_layers=2),
    **{"ViT" + head: VIT for head in ["Model", "ForImageClassification"]},
    "ViTModel-unbiased": dict(VIT, qkv_bias=False),
    **{"Whisper" + head: WHISPER for head in ["Model", "ForConditionalGeneration", "ForAudioClassification"]},
    "WhisperForConditionalGeneration-untied": dict(WHISPER, tie_word_embeddings=False),
    **{"Llama" + head: LLAMA for head in ["Model", "ForCausalLM"]},
    "LlamaForCausalLM-tied": dict(LLAMA, tie_word_embeddings=True),
    "LlamaForCausalLM-biased": dict(LLAMA, attention_bias=True),
}


def example(kind, config):
    ids = np.array([[3, 5, 7, 11, 13, 17, 19, 23]])
    if kind.startswith("ViT"):
        return {"pixel_values": torch.randn(1, 3, 15, 15).numpy()}
    inputs = {"input_ids": ids[None] if "MultipleChoice" in kind or "DoubleHeads" in kind else ids}
    if kind.startswith("Whisper"):
        inputs = {"input_features": torch.randn(1, 5, 18).numpy()}
    if hasattr(config, "decoder_start_token_id") and kind.endswith(("T5Model", "WhisperModel", "Generation")):
        inputs["decoder_input_ids"] = ids[:, :5]
    return inputs


def build(directory, kind, settings):
    torch.manual_seed(zlib.crc32(directory.name.encode()))
    if kind.endswith("Classification"):
        settings = dict(settings, num_labels=7)
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**settings, attn_implementation="eager")).eval().requires_grad_(False)
    if "T5For" in kind and settings.get("tie_word_embeddings") is False:  # 5.27 ties them regardless
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.shared.weight), False)
    for name, parameter in model.named_parameters():
        if not (settings.get("sinusoidal_pos_embds") and "position" in name):
            parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(directory / "hf")
    inputs = example(kind, model.config)
    output = model(**{key: torch.tensor(value) for key, value in inputs.items()})[0]
    np.savez(directory / "io.npz", output=output.numpy(), **inputs)
    (directory / "settings.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for case, settings in CASES.items():
        if all(word in case for word in sys.argv[2:]):
            build(Path(sys.argv[1], case), case.partition("-")[0], settings)
