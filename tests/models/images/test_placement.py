"""Each family's own processor is the judge of where its images go."""

import PIL.Image
import pytest
import transformers

from endstop.models.images.placement import ImagePlacer
from endstop.models.images.processor import Processor
from endstop.protocol.messages import Image
from tests.tiny import sentencepiece_tokenizer

MARKERS = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "boa", "eoa", "audio")}


def gemma3(tokenizer):
    return transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), tokenizer, image_seq_length=4)


def gemma3n(tokenizer):
    sounds, images = transformers.Gemma3nAudioFeatureExtractor(), transformers.SiglipImageProcessorPil()
    return transformers.Gemma3nProcessor(sounds, images, tokenizer, image_seq_length=4)


@pytest.mark.parametrize(("family", "marker"), [(gemma3, "<boi>"), (gemma3n, "<image>")])
def test_an_image_goes_where_the_familys_template_marks_it(tmp_path, family, marker):
    backend = sentencepiece_tokenizer().backend_tokenizer
    backend.pre_tokenizer.prepend_scheme = "never"  # as in Gemma's own
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=MARKERS)
    (reference := family(tokenizer)).save_pretrained(tmp_path)
    text, picture = f"one{marker}two", PIL.Image.new("RGB", (8, 8))
    token_ids, _ = ImagePlacer(Processor(tmp_path, {})).place(
        tokenizer.encode(text), [Image(8, 8, picture.tobytes(), b"")], "messages"
    )
    assert list(token_ids) == list(reference(text=[text], images=[[picture]])["input_ids"][0])
