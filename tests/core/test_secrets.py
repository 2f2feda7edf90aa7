"""Secrets are masked wherever they stand, and nothing else is touched."""

import copy
import json
from pathlib import Path

import pytest

from guessgym.secrets import MASK, masked, masked_names

RANDOM = "a1B2c3D4e5F6g7H8i9J0k1L2"
SECRET_NAMES = """api_key apiKey X-API-Key OPENAI_API_KEY apikey api_keys token hub_token HF_TOKEN
    accessToken password db_password PGPASSWORD pwd Authorization client_secret secret_key
    aws_secret_access_key credentials auth Cookie private_key openai_key"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_value_is_masked_by_its_name_at_any_depth(name):
    assert masked({"a": [{"b": {name: "hunter"}}]}) == {"a": [{"b": {name: MASK}}]}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (f"sk-proj-{RANDOM}", "*"),
        ("sk-test12345", "*"),
        (f"Use hf_{RANDOM}, please.", "Use *, please."),
        (f"AIza{RANDOM}", "*"),
        ("Bearer abc.def-123", "Bearer *"),
        ("Authorization: Basic dXNlcjpwdw==", "Authorization: *"),
        ("X-Api-Key: hunter", "X-Api-Key: *"),
        ("postgres://ann:p@ss@db:5432/shop", "postgres://ann:*@db:5432/shop"),
        ("redis://:hunter@db", "redis://:*@db"),
        ("https://host/a.csv?page=2&api_key=hunter&x=1", "https://host/a.csv?page=2&api_key=*&x=1"),
        (f"https://host/a.csv?key={RANDOM}", "https://host/a.csv?key=*"),
        ("Server=db;Password=hunter;Database=shop", "Server=db;Password=*;Database=shop"),
        ("python server.py --api-key hunter --port 1", "python server.py --api-key * --port 1"),
        ('{"size": 3, "api_key": "two words"', '{"size": 3, "api_key": "*"'),
        ("{'token': 'hunter'}", "{'token': '*'}"),
        ("{token: hunter}", "{token: *}"),
        ('{"sort_key": "url?token=hunter",', '{"sort_key": "url?token=*",'),
        ('{"judge": "{\\"token\\": \\"hunter\\"}"}', '{"judge": "{\\"token\\": \\"*\\"}"}'),
    ],
)
def test_a_secret_is_masked_inside_a_string(given, expected):
    expected = expected.replace("*", MASK)
    assert masked(given) == expected
    assert masked(expected) == expected


def test_lists_numbers_and_whole_groups_are_masked():
    given = {
        "command": ["serve", "--token", "hunter", "--port", "80"],
        "auth": ("ann", "hunter"),
        "credentials": {"id": "hunter", "pin": 1234},
        "password": 1234,
        "weather_key": RANDOM,
    }
    assert masked(given) == {
        "command": ["serve", "--token", MASK, "--port", "80"],
        "auth": (MASK, MASK),
        "credentials": {"id": MASK, "pin": MASK},
        "password": MASK,
        "weather_key": MASK,
    }


def test_ordinary_settings_are_untouched():
    settings = {
        "max_tokens": 128,
        "eos_token": "<|im_end|>",
        "stop_tokens": ["END"],
        "answer_key": "answer",
        "key": "question_2024",
        "secret": 42,
        "token": True,
        "hub_token": None,
        "api_key": "",
        "api_key_var": "OPENAI_API_KEY",
        "tokenizer": "gpt2",
        "author": "Ann",
        "dataset": "data/sk-reviews2024",
        "files": ["sk-reviews2024.csv", "hf_banking77", "task-0123456789abcdefghijkl"],
        "folder": Path("runs/beer"),
        "data_hash": "0123456789abcdef0123456789abcdef",
        "url": "http://127.0.0.1:8000/v1?user=ann@example.org&key=name",
        "prompt": "Be the bearer of news. Bearer bonds pay. Your token: X. The password is a word.",
        "env_args": '{"size":3,  "max_tokens": 5}',
    }
    assert masked(settings) == settings
    assert masked_names(settings) == []


def test_the_names_of_secrets_are_known_before_and_after_masking():
    settings = {"size": 3, "judge": {"api_key": "hunter"}, "env_args": '{"password": "hunter"}'}
    before = copy.deepcopy(settings)
    saved = json.loads(json.dumps(masked(settings)))
    assert json.loads(saved["env_args"]) == {"password": MASK}
    assert masked_names(settings) == masked_names(saved) == ["judge", "env_args"]
    assert settings == before
