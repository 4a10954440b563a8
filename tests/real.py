"""The published pooling and vision models that the tests use, and their own libraries as the judges."""

import torch
import transformers

POOLING_MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "ranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXTS = [
    "Hi",
    "  Paris is the capital of France.\n",
    "What a dreadful, tedious film.",
    "Ünïcödé, 中文 and 🙂.",
    "A joy from start to finish, and " * 25,
    *(f"Sentence number {count} is {'very ' * count}long." for count in range(0, 60, 4)),
]


@torch.no_grad()
def reference_head(folder, texts, pairs=None, **options):
    """A classifier's logits, for one input at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    inputs = zip(texts, pairs or [None] * len(texts), strict=True)
    # Each is a batch of one, as in sentence-transformers. Outside a batch, an empty second text counts as none.
    batches = ([text if pair is None else (text, pair)] for text, pair in inputs)
    return torch.cat([model(**tokenizer(batch, return_tensors="pt", **options)).logits for batch in batches])


class VisionReference:
    def __init__(self, folder, processor_args):
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self._args = processor_args

    def inputs(self, parts, add_generation_prompt=True):
        """`parts` are strings and pictures."""
        content = [{"type": "text", "text": it} if isinstance(it, str) else {"type": "image"} for it in parts]
        messages = [{"role": "user", "content": content}]
        text = self._processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
        pictures = [part for part in parts if not isinstance(part, str)]
        options = self._args | {"add_special_tokens": False, "return_tensors": "pt"}
        return self._processor(text=[text], images=[pictures] if pictures else None, **options)

    def greedy(self, parts, count):
        inputs = self.inputs(parts)
        config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count, eos_token_id=[], pad_token_id=0)
        return self._model.generate(**inputs, generation_config=config)[0, -count:].tolist()

    @torch.no_grad()
    def embedding(self, parts):
        state = self._model.model(**self.inputs(parts, add_generation_prompt=False)).last_hidden_state[0, -1]
        return (state / state.norm()).numpy()
