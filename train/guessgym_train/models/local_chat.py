"""A local transformers model, with or without vision, behind the API client's interface."""

import asyncio
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from guessgym.clients.api import Completion, ServiceError
from guessgym.data.images import image_of
from guessgym.errors import InputError
from guessgym_train.models.hardware import best_dtype, checked_device
from guessgym_train.models.loading import load_for_inference, loading


class LocalChat:
    concurrency = 1

    def __init__(self, model: str, device: str | None = None) -> None:
        self.model, self._device = model, device
        with loading(model):
            self._sees = hasattr(AutoConfig.from_pretrained(model), "vision_config")

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        device = checked_device(self._device)
        if not self._sees:
            model, processor = load_for_inference(self.model, best_dtype(device))
            return model.to(device), processor
        with loading(self.model):
            processor = AutoProcessor.from_pretrained(self.model)
            model = AutoModelForImageTextToText.from_pretrained(
                self.model, dtype=best_dtype(device)
            )
        if device.type == "cpu" and hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False  # it makes up to 17 images of one
        return model.to(device), processor

    async def complete(
        self, messages: list[Any], max_tokens: int | None, temperature: float | None
    ) -> Completion:
        await asyncio.sleep(0)  # lets Ctrl-C through
        chat = [{**message, "content": self._content(message["content"])} for message in messages]
        try:
            model, processor = self._loaded
        except InputError as error:
            raise ServiceError(str(error)) from None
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
        reply = output[0, inputs["input_ids"].shape[1] :]
        text = processor.decode(reply, skip_special_tokens=True)
        return Completion(text, cut_off=len(reply) == max_tokens)

    async def close(self) -> None:
        self.__dict__.pop("_loaded", None)

    def _content(self, content: str | list[dict[str, Any]]) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}] if self._sees else content
        if not self._sees:
            raise ServiceError(f"{self.model} does not take images; choose a vision model.")
        urls = [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
        images = [image_of(url) for url in urls]
        texts = [part for part in content if part["type"] == "text"]
        return [*({"type": "image", "image": image} for image in images), *texts]
