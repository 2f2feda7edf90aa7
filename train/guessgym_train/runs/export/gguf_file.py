"""A run as one GGUF file, which llama.cpp and Ollama serve, with its Modelfile."""

from contextlib import closing
from pathlib import Path

from gguf import GGUFWriter

from guessgym.errors import InputError
from guessgym.files import replacing, write_atomically
from guessgym_train.models.loading import adapter_base, load_config, merged
from guessgym_train.runs.export import gguf_vocabulary, gguf_weights, ollama
from guessgym_train.runs.export.source import Source, open_source
from guessgym_train.runs.folder import saving


def export_gguf(adapter: str, out: Path, quantize: str, with_prompt: bool = False) -> Path:
    """Write the adapter, merged into its base, to a new file. Return the path of its Modelfile."""
    base, revision = adapter_base(adapter)
    modelfile_path = out.with_suffix(".Modelfile")
    for path in (out, modelfile_path):
        if path.exists():
            raise InputError(f"{path} exists already. Delete it, or choose another name.")

    config = load_config(base, revision=revision)
    _refuse(gguf_weights.obstacle(config), adapter, out)
    source = open_source(adapter, with_prompt)
    _refuse(gguf_vocabulary.obstacle(source.codec.tokenizer), adapter, out)
    if source.card.tools:
        ollama.warn_of_unparsed_calls(source.codec.tool_format.syntax, source.card.tools)

    template = ollama.go_template(source.codec, source.built_in)
    context = gguf_weights.context_length(config)
    with replacing(out) as partial, saving(partial):
        _write(source, partial, out.stem, quantize)
    modelfile = ollama.modelfile(out.name, template, context, source.reply_limit)
    write_atomically(modelfile_path, modelfile)
    return modelfile_path


def _refuse(obstacle: str | None, adapter: str, out: Path) -> None:
    if obstacle:
        folder = out.with_suffix("")
        raise InputError(
            f"GGUF is written for dense models of Llama's family, Granite and Qwen, and this one "
            f"{obstacle}. Export it to a folder, and convert that with llama.cpp's script:\n"
            f"  guessgym export {adapter} {folder}\n"
            f"  python llama.cpp/convert_hf_to_gguf.py {folder} --outfile {out}"
        )


def _write(source: Source, file: Path, name: str, quantize: str) -> None:
    model = merged(source.model)
    with closing(GGUFWriter(file, gguf_weights.architecture_of(model.config))) as writer:
        writer.add_name(name)
        # llama-server takes these as its defaults, and so decodes as the run was scored.
        writer.add_sampling_temp(0.0)
        writer.add_sampling_penalty_repeat(1.0)
        writer.add_chat_template(source.built_in.chat_template(source.codec))
        gguf_vocabulary.add_vocabulary(
            writer, source.codec.tokenizer, model.config.vocab_size, source.stop_tokens
        )
        gguf_weights.add_model(writer, model, quantize)

        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
