"""A local transformers model, with or without vision, behind the API client's interface."""

import asyncio

import torch
from transformers import (
    AutoModelForImageTextToText,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from guessgym.calls import Message
from guessgym.clients.api import Completion, ServiceError
from guessgym.data.images import image_of
from guessgym.errors import InputError
from guessgym.task import Messages
from guessgym_train.models.hardware import best_dtype, checked_device
from guessgym_train.models.hub import source_of
from guessgym_train.models.loading import load_config, load_for_inference, load_processor, loading

_Loaded = tuple[PreTrainedModel, PreTrainedTokenizerBase | ProcessorMixin]


class LocalChat:
    """Completes chats one at a time. The weights are loaded for the first of them."""

    concurrency = 1

    def __init__(self, model: str, device: str | None = None) -> None:
        self.model = model
        self._device = checked_device(device)
        self._sees = hasattr(load_config(model), "vision_config")
        self._loaded: _Loaded | None = None

    async def complete(
        self, messages: Messages, max_tokens: int | None, temperature: float | None
    ) -> Completion:
        """Return the model's reply, which is greedy unless a temperature is given."""
        await asyncio.sleep(0)  # lets Ctrl-C through
        chat = [self._for_template(message) for message in messages]
        if self._loaded is None:
            try:
                self._loaded = self._load()
            except InputError as error:
                raise ServiceError(str(error)) from None
        model, processor = self._loaded
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        randomness = {"temperature": temperature} if temperature else {}
        with torch.inference_mode():
            output = model.generate(
                **inputs, max_new_tokens=max_tokens, do_sample=bool(temperature), **randomness
            )
        prompt_length = inputs["input_ids"].shape[1]
        reply = output[0, prompt_length:]
        text = processor.decode(reply, skip_special_tokens=True)
        return Completion(text, cut_off=len(reply) == max_tokens)

    async def close(self) -> None:
        """Free the model's memory."""
        self._loaded = None

    def _load(self) -> _Loaded:
        dtype = best_dtype(self._device)
        if not self._sees:
            model, tokenizer = load_for_inference(self.model, dtype)
            return model.to(self._device), tokenizer
        processor = load_processor(self.model)
        with loading(self.model):
            model = AutoModelForImageTextToText.from_pretrained(source_of(self.model), dtype=dtype)
        if self._device.type == "cpu" and hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False  # it makes up to 17 images of one
        return model.to(self._device), processor

    def _for_template(self, message: Message) -> Message:
        """Give a text model its content as text, and a vision model as parts with images first."""
        content = message["content"]
        if not self._sees:
            if not isinstance(content, str):
                raise ServiceError(f"{self.model} does not take images; choose a vision model.")
            return message
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        urls = [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
        images = [{"type": "image", "image": image_of(url)} for url in urls]
        texts = [part for part in content if part["type"] == "text"]
        return message | {"content": images + texts}
