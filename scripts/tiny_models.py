"""Two-layer PyTorch models with random weights, by name."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

VOCABULARY, POSITIONS, IMAGE_SIZE, HIDDEN, HEADS = 101, 130, 32, 48, 3

COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
STACK = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": 2, "intermediate_size": 80}
TEXT = COMMON | STACK | {"max_position_embeddings": POSITIONS}
WIDE = TEXT | {"hidden_size": 64, "num_attention_heads": 4}
GROUPED = WIDE | {"num_key_value_heads": 2}
WINDOWED = GROUPED | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
IMAGE = STACK | {"image_size": IMAGE_SIZE, "patch_size": 8}
SEQ2SEQ = COMMON | {"d_model": HEADS * 8, "decoder_start_token_id": 2}
BART = SEQ2SEQ | {"max_position_embeddings": POSITIONS, "forced_eos_token_id": None}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": HEADS, f"{side}_ffn_dim": 40}
T5 = SEQ2SEQ | {"d_kv": 8, "d_ff": 40, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}

ENCODER, CLASSIFIER = "feature-extraction", "text-classification"
DECODER, ENCODER_DECODER = "text-generation-with-past", "text2text-generation-with-past"
AUTO_CLASSES = {
    ENCODER: transformers.AutoModel,
    CLASSIFIER: transformers.AutoModelForSequenceClassification,
    DECODER: transformers.AutoModelForCausalLM,
    "text-generation": transformers.AutoModelForCausalLM,
    ENCODER_DECODER: transformers.AutoModelForSeq2SeqLM,
}


@dataclass(frozen=True)
class Architecture:
    """A model of the transformers library. `task` is Optimum's word for its head and interface."""

    model_type: str
    task: str = ENCODER
    settings: dict[str, Any] = field(default_factory=lambda: TEXT)
    dtype: torch.dtype = torch.float32


MODERNBERT = TEXT | {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2}
SWIN = {"image_size": IMAGE_SIZE, "patch_size": 2, "embed_dim": 24, "depths": [2], "num_heads": [3], "window_size": 4}
FALCON = COMMON | {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "ffn_hidden_size": 80}
DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16, "share_att_key": True}
MOBILEBERT = {"embedding_size": 24, "intra_bottleneck_size": 24, "num_feedforward_networks": 2}
WAV2VEC2 = {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8}

ARCHITECTURES = {
    "bert": Architecture("bert"),
    "bert_classifier": Architecture("bert", CLASSIFIER),
    "bert_fp16": Architecture("bert", dtype=torch.float16),
    "camembert": Architecture("camembert"),
    "convbert": Architecture("convbert", settings=WIDE | {"embedding_size": 64}),
    "deberta_v2": Architecture("deberta-v2", settings=TEXT | DEBERTA),
    "distilbert": Architecture("distilbert", settings=TEXT | {"hidden_dim": 80}),
    "electra": Architecture("electra", settings=TEXT | {"embedding_size": 24}),
    "mobilebert": Architecture("mobilebert", settings=TEXT | MOBILEBERT),
    "modernbert": Architecture("modernbert", settings=MODERNBERT | {"reference_compile": False}),
    "nomic_bert": Architecture("nomic_bert"),
    "roberta": Architecture("roberta"),
    "roformer": Architecture("roformer"),
    "xlm_roberta": Architecture("xlm-roberta"),
    "beit": Architecture("beit", settings=IMAGE | {"use_relative_position_bias": True}),
    "clip_vision": Architecture("clip_vision_model", settings=IMAGE),
    "deit": Architecture("deit", settings=IMAGE),
    "siglip_vision": Architecture("siglip_vision_model", settings=IMAGE),
    "swin": Architecture("swin", settings=SWIN),
    "vit": Architecture("vit", settings=IMAGE),
    "wav2vec2": Architecture("wav2vec2", settings=STACK | WAV2VEC2),
    "bloom": Architecture("bloom", DECODER),
    "codegen": Architecture("codegen", DECODER, WIDE | {"rotary_dim": 8, "n_inner": 80}),
    "cohere": Architecture("cohere", DECODER, GROUPED),
    "falcon": Architecture("falcon", DECODER, FALCON | {"multi_query": True}),
    "falcon_alibi": Architecture(
        "falcon", DECODER, FALCON | {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}
    ),
    "gemma": Architecture("gemma", DECODER, GROUPED | {"head_dim": 16, "num_key_value_heads": 1}),
    "gemma2": Architecture("gemma2", DECODER, WINDOWED | {"attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 24}),
    "gemma3_text": Architecture("gemma3_text", DECODER, WINDOWED),
    "gpt2": Architecture("gpt2", DECODER, TEXT | {"n_inner": 80}),
    "gpt_bigcode": Architecture("gpt_bigcode", DECODER, TEXT | {"n_inner": 80}),
    "gpt_neo": Architecture(
        "gpt_neo", DECODER, TEXT | {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8}
    ),
    "gpt_oss": Architecture("gpt_oss", DECODER, WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "gptj": Architecture("gptj", DECODER, TEXT | {"rotary_dim": 8, "n_inner": 80}),
    "granite": Architecture("granite", DECODER, GROUPED | {"attention_multiplier": 0.2, "residual_multiplier": 0.5}),
    "llama": Architecture("llama", DECODER, GROUPED | {"tie_word_embeddings": True}),
    "llama_fp16": Architecture("llama", DECODER, GROUPED, torch.float16),
    "llama_no_past_fp16": Architecture("llama", "text-generation", GROUPED, torch.float16),
    "mistral": Architecture("mistral", DECODER, GROUPED | {"sliding_window": 8}),
    "mpt": Architecture("mpt", DECODER, WIDE | {"max_seq_len": POSITIONS}),
    "olmo2": Architecture("olmo2", DECODER, GROUPED),
    "opt": Architecture("opt", DECODER, TEXT | {"ffn_dim": 80, "word_embed_proj_dim": HIDDEN}),
    "phi": Architecture("phi", DECODER, WIDE),
    "qwen2": Architecture("qwen2", DECODER, GROUPED),
    "stablelm": Architecture("stablelm", DECODER, GROUPED),
    "bart": Architecture("bart", ENCODER_DECODER, BART),
    "m2m100": Architecture("m2m_100", ENCODER_DECODER, BART),
    "marian": Architecture("marian", ENCODER_DECODER, BART),
    "mbart": Architecture("mbart", ENCODER_DECODER, BART),
    "mt5": Architecture("mt5", ENCODER_DECODER, T5),
    "pegasus": Architecture("pegasus", ENCODER_DECODER, BART),
    "t5": Architecture("t5", ENCODER_DECODER, T5),
}


def randomize(model: nn.Module) -> nn.Module:
    """Weights under which a dropped term shows: non-zero biases, gains unlike 1, scores that are not flat."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if not weight.requires_grad:  # a sinusoidal table
            continue
        if weight.ndim > 1:
            nn.init.normal_(weight, std=1.2 * weight[0].numel() ** -0.5)
        else:
            nn.init.normal_(weight, mean=0 if "bias" in name else 1, std=0.2)
    return model.eval()


def build(name: str, attention: str) -> Any:
    architecture = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(architecture.model_type, **architecture.settings)
    model = AUTO_CLASSES[architecture.task].from_config(config, attn_implementation=attention)
    return randomize(model).to(architecture.dtype)


class MeanPooled(nn.Module):
    """A sentence embedder: the normalized mean over real tokens."""

    def __init__(self, attention: str) -> None:
        super().__init__()
        self.encoder = build("bert", attention)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        weights = attention_mask.unsqueeze(-1).expand(hidden.size()).float()
        return nn.functional.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


class LowRankAdapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 4, bias=False), nn.Linear(4, base.out_features, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.base(hidden) + self.up(self.down(hidden)) * 0.5


def bert_with_lora(attention: str) -> nn.Module:
    model = build("bert", attention)
    for layer in model.encoder.layer:
        block = layer.attention.self
        block.query, block.value = LowRankAdapted(block.query), LowRankAdapted(block.value)
    return randomize(model)


class TorchEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, 80, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.encoder(self.embedding(input_ids) * 5, src_key_padding_mask=attention_mask == 0)


class TorchAttention(nn.Module):
    """nn.MultiheadAttention in its default layout, sequence first. Asking for the weights picks its eager form."""

    def __init__(self, attention: str) -> None:
        super().__init__()
        self.eager = attention == "eager"
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(nn.MultiheadAttention(HIDDEN, HEADS) for _ in range(2))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = self.embedding(input_ids).transpose(0, 1) * 5
        for layer in self.layers:
            hidden = hidden + layer(hidden, hidden, hidden, attention_mask == 0, need_weights=self.eager)[0]
        return hidden.transpose(0, 1)


def vae_decoder() -> nn.Module:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 16),
        norm_num_groups=4,
    )
    return randomize(nn.Sequential(vae.post_quant_conv, vae.decoder))


def unet() -> nn.Module:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=24,
        attention_head_dim=2,  # the number of heads, despite its name
        time_embedding_dim=16,
    )
    return randomize(model)
