import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.cli.prompt_file import read_rows
from orchestrator.client.chats import warn_once
from orchestrator.client.prompts import read_row
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.rollouts import Rollout
from orchestrator.text.model_text import ModelText
from tests.text.reference.cases import normalised
from tests.tiny import write_tiny_model

CHAT = [{"role": "user", "content": "two"}]
ROWS = [{"prompt": 'a, "b"\nc', "max_tokens": 3.0, "id": "007"}, {"prompt": "é", "max_tokens": None, "id": "8"}]
CSV = 'prompt,max_tokens,id\r\n"a, ""b""\nc",3.0,007\r\né,,8\r\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelText(normalised(write_tiny_model(tmp_path_factory.mktemp("model"))))


def rows_of(content, name, **options):
    return list(read_rows(content.encode() if isinstance(content, str) else content, name, **options).values())


def columnar(write, rows=ROWS):
    sink = io.BytesIO()
    table = pa.Table.from_pylist(rows)
    with write(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def spreadsheet(*grid):
    """The smallest OpenDocument spreadsheet that has these rows."""

    def cell(value):
        kind = "string-value" if isinstance(value, str) else "value"
        return "<table:table-cell/>" if value is None else f"<table:table-cell office:{kind}='{value}'/>"

    rows = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in grid)
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f"<table:table table:name='one'>{rows}</table:table>")
    return sink.getvalue()


FILES = {
    "a.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "a.json": json.dumps(ROWS, indent=2).encode(),
    "from jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "a.csv": CSV.encode(),
    "UTF-16.CSV": CSV.encode("utf-16"),
    "titled.csv": b'Export;;\n\nPrompt; Max Tokens;id\n"a, ""b""\nc";3;007\n;;\n\xc3\xa9;NA;8\n',
    "a.tsv": b'prompt\tmax_tokens\tid\n"a, ""b""\nc"\t3\t007\n\xc3\xa9\t\t8\n',
    "spaced.csv": 'prompt, max_tokens, id\n"a, ""b""\nc", 3, 007\né, , 8\n'.encode(),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a.csv.zst": zstandard.compress(CSV[:9].encode()) + zstandard.compress(CSV[9:].encode()),
    "a.parquet": columnar(pyarrow.parquet.ParquetWriter),
    "a.feather": columnar(pa.ipc.new_file),
    "a.arrow": columnar(pa.ipc.new_stream),
    "a.ods": spreadsheet(ROWS[0].keys(), *(row.values() for row in ROWS)),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(name):
    assert rows_of(FILES[name], name) == ROWS


def test_the_format_wins_over_the_suffix():
    assert rows_of(FILES["a.parquet"], "a.txt", form="parquet") == rows_of(CSV, "standard input", form="csv") == ROWS
    assert rows_of("prompt,id\n{}", "a.txt") == [{"prompt": "prompt,id"}, {"prompt": "{}"}]


def test_concatenated_files_give_the_rows_of_each():
    assert rows_of(CSV.encode("utf-8-sig") * 2, "a.csv") == ROWS * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "first \nsecond é\u2028half\n"),
        ("a.jsonl", '{"prompt": "first "}\n{"prompt": "second é\u2028half"}\n'),
    ],
)
def test_encodings_line_ends_and_blank_lines_make_no_difference(name, content):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"):
        for line_end in ("\n", "\r\n", "\r", "\r\n \t\r\n"):
            saved = ("\ufeff" + content.replace("\n", line_end)).encode(encoding)
            assert rows_of(saved, name) == [{"prompt": "first "}, {"prompt": "second é\u2028half"}]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "lines"), [("a.csv", "prompt\na"), ("a.txt", "\na"), ("a.json", '\n{"prompt": "a"}')])
def test_the_fences_around_a_copied_file_are_not_prompts(name, lines, line_end):
    copied = f"\n```{name[2:]}\n{lines}\n```\n".replace("\n", line_end)
    assert read_rows(copied.encode(), name) == {"line 4": {"prompt": "a"}}


def test_a_parquet_row_gets_no_keys_from_other_rows():
    def row(name):
        tool = {"name": "f", "parameters": {"properties": {name: {"type": "string"}}}}
        return {"messages": CHAT, "tools": [tool], "chat_template_kwargs": {name: False}}

    rows = [row("city"), row("enable_thinking")]
    assert rows_of(columnar(pyarrow.parquet.ParquetWriter, rows), "a.parquet") == rows


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.csv", "prompt,Gold Answer\na,4\n", [{"prompt": "a", "Gold Answer": "4"}]),
        ("a.csv", "prompt, id\na, 4\n", [{"prompt": "a", "id": "4"}]),
        ("a.csv", "prompt;top_p\na;0,7\n", [{"prompt": "a", "top_p": 0.7}]),
        ("a.csv", 'prompt\n"```\na\n```"\n```\n', [{"prompt": "```\na\n```"}, {"prompt": "```"}]),
        ("a.tsv", "prompt\nHello, world\n", [{"prompt": "Hello, world"}]),
        ("a.csv", "prompt;id\nBe kind, prompt, brief;4\n", [{"prompt": "Be kind, prompt, brief", "id": "4"}]),
        ("a.csv", "Saved,2026-01-02\nprompt,id\na,4\n", [{"prompt": "a", "id": "4"}]),
    ],
)
def test_a_header_is_told_from_titles_and_prompts(name, content, rows):
    assert rows_of(content, name) == rows


def test_a_column_may_be_named():
    row = {"question": "1 + 1?", "answer": "2"}
    assert rows_of("Question,answer\n1 + 1?,2\n", "a.csv", column="question") == [row]
    assert rows_of(json.dumps(row), "a.json", column="question") == [row]


def test_cells_hold_chats_lists_and_flags_as_pandas_writes_them():
    table = f',prompt,stop,ignore_eos,stop_token_ids\n0,"{CHAT}",###,True,"[1, 2]"\n1,[1],"[\'a\']",FALSE,\n'
    assert rows_of(table, "a.csv") == [
        {"column 1": "0", "prompt": CHAT, "stop": "###", "ignore_eos": True, "stop_token_ids": [1, 2]},
        {"column 1": "1", "prompt": "[1]", "stop": ["a"], "ignore_eos": False, "stop_token_ids": None},
    ]


@pytest.mark.parametrize(
    ("field", "cell", "value"),
    [
        ("stop", "[ 'a', 'b' ] ", ["a", "b"]),
        ("stop", "NaN", None),
        ("stop", " ", " "),
        ("max_new_tokens", "", None),
        ("chat", "[{'name': 'a', 'role': 'user', 'content': 'b'}]", [{"name": "a", "role": "user", "content": "b"}]),
        ("chat", "[{'name': 'a'}] is a list", "[{'name': 'a'}] is a list"),
    ],
)
def test_a_cell_is_read_as_its_writer_meant_it(field, cell, value):
    column = "chat" if field == "chat" else None
    assert rows_of(f'prompt,{field}\na,"{cell}"\n', "a.csv", column=column)[0][field] == value


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\r\n\r\n{"prompt": "b"', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", 'a title\n{"prompt": "a"}', "line 1: not valid JSON.*--format"),
        ("a.jsonl", '{"prompt": "a"} {"prompt": "b"}', "line 1: .*alone on its line"),
        ("a.json", '["a", "b"]', "line 1, item 1: a row must be an object"),
        ("a.jsonl", '{"question": "a"}', "line 1: needs exactly one of .*'question'; --column"),
        ("a.jsonl", '{"prompt": "a", "prompt_token_ids": [1]}', "line 1: needs exactly one"),
        ("a.txt", "one\ncafé au lait".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", "\n \n", "a.txt has no prompts"),
        ("a.csv", "question,answer\n1 + 1?,2\n", "no column is named prompt.*--column"),
        ("a.csv", "question,kind\nWhy?,prompt\nHow?,reply\n", "line 1: no column is named prompt"),
        ("a.csv", "prompt\none, two\n", "line 2: has 2 cells"),
        ("a.csv", 'prompt,id\n"one,1\ntwo,2\n', "line 2: not valid CSV"),
        ("a.csv", "Here it is:\n```csv\nprompt\na\n```\nEnjoy!", "line 5: this ends a block of Markdown"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns"),
        ("a.csv", "prompt,stop\na,['b' 'c']\n", "line 2: stop: cannot read"),
        ("a.csv", "prompt;max_tokens\na;1,200\n", "two numbers"),
        ("a.csv", "prompt;max_tokens\na;1.000\n", "two numbers"),
        ("a.yaml", "- prompt: a", "none of the suffixes .*--format"),
        ("prompts", '{"prompt": "a"}', "none of the suffixes"),
        ("a.parquet", FILES["a.parquet"][:-9], "not a readable Parquet"),
        ("a.csv.zst", FILES["a.csv.zst"][:-2], "cut short"),
        ("a.xlsx", "text", "not a readable workbook"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(name, content, message):
    with pytest.raises(InvalidRequest, match=message):
        rows_of(content, name)


def test_a_missing_reader_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InvalidRequest, match=r"regatta-rl\[tables\]"):
        rows_of(FILES["a.parquet"], "a.parquet")


def test_a_row_from_pandas_keeps_only_what_a_rollout_takes(model):
    row = {"id": 1, "messages": np.array(CHAT), "prompt": np.nan, "max_tokens": np.float64(3), "seed": np.nan}
    row |= {"policy": np.nan, "run": "", "weight_version": None}
    own = read_row(row, lambda: model)
    assert json.dumps(own) == json.dumps({"max_tokens": 3, "prompt_token_ids": model.encode_chat(CHAT)})


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("temprature", "did you mean temperature"),
        ("maxTokens", "did you mean max_tokens"),
        ("weight_verison", "did you mean weight_version"),
        ("responseFormat", "did you mean response_format"),
        ("enable_thinking", "only chat messages"),
        ("sampling_params", "the row itself"),
        ("extra_body", "the row itself"),
        ("policy", "the call chooses"),
        ("weight_version", "the call chooses"),
        ("run", "the call chooses"),
    ],
)
def test_a_misspelt_or_misplaced_field_is_refused(model, name, advice):
    with pytest.raises(InvalidRequest, match=f"^{name}: .*{advice}"):
        read_row({"prompt": "a", name: {"a": 0}, "answer": 1}, lambda: model)


def test_a_data_sets_own_columns_pass(model):
    columns = (
        "answer id label prompt_id solution reward_model data_source extra_info ability question problem topic step "
        "speed model source split level type subject tag tool document context input output input_ids top min max "
        "n_tokens num_tokens max_turns ref_logprobs section_id policy_id run_id episode message prompts metadata task"
    )
    row = dict.fromkeys(columns.split(), "x") | {"prompt": [5], 0: "x"}
    assert read_row(row, lambda: model) == {"prompt_token_ids": [5]}


def test_a_row_has_its_own_session_and_thinking(tmp_path):
    thinker = write_tiny_model(tmp_path)
    (thinker / "chat_template.jinja").write_text("{{ messages[0].content }} {{ enable_thinking }}")
    text = ModelText(thinker)
    (row,) = rows_of("""messages,enable_thinking,session_id\n"[{'role': 'user', 'content': 'a'}]",FALSE,7""", "a.csv")
    assert read_row(row, lambda: text) == {"prompt_token_ids": text.encode("a False"), "session_id": "7"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "max_new_tokens": 3}, "max_new_tokens: not supported"),
        ({"prompt": "a", "chat_template_kwargs": {"a": 1}}, "only chat messages"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "a"}}, "cannot be set here"),
        ({"messages": CHAT, "continue_final_message": True, "add_generation_prompt": True}, "must then be false"),
        ({"messages": [{"speaker": "human", "value": "a"}]}, "needs a role"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "only the assistant's answer"),
        ({"conversations": "Hello"}, "conversations: must be a list"),
        ({"conversations": [{"from": "function_call", "value": "f("}]}, "function_call: not valid JSON"),
        ({"messages": CHAT, "tools": "search, calculator"}, "tools: not valid JSON"),
        ({"prompt": "a", "max_tokens": "2.5"}, "max_tokens: .*integer"),
        ({"messages": [{"role": "user", "Content": "a"}]}, "belongs in content"),
        ({"messages": [{"role": "user", "message": "a"}]}, "belongs in content"),
        ({"messages": [{"role": "user", "text": "a"}]}, "belongs in content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(model, row, message):
    with pytest.raises(InvalidRequest, match=message):
        read_row(row, lambda: model)


@settings(deadline=None, max_examples=200, derandomize=True)
@given(name=st.sampled_from(list(FILES)), place=st.integers(0, 2000), patch=st.binary(max_size=4))
def test_a_damaged_file_gives_rows_or_a_refusal_that_names_it(name, place, patch):
    content = FILES[name]
    place %= len(content)
    try:
        assert rows_of(content[:place] + patch + content[place + 2 :], name)
    except InvalidRequest as error:
        assert str(error).startswith(name)


def test_a_table_gives_constraints_only_under_their_exact_names(model):
    table = 'prompt,regex,guided_choice,logit_bias,Response Format\na,[12],,{5: -1},prose\nb,,"[""x""]",,list\n'
    first, second = (Rollout.parse(read_row(row, lambda: model)) for row in rows_of(table, "a.csv"))
    assert (first.structured_outputs, first.logit_bias) == ({"regex": "[12]"}, {"5": -1})
    assert (second.structured_outputs, second.logit_bias) == ({"choice": ["x"]}, {})


def test_a_rows_values_are_converted_as_over_http(model):
    row = {
        "max_tokens": "2",
        "n": 3.0,
        "temperature": "0.5",
        "ignore_eos": "true",
        "stop_token_ids": ["5"],
        "stop": "7",
    }
    wanted = {"max_tokens": 2, "n": 3, "temperature": 0.5, "ignore_eos": True, "stop_token_ids": [5], "stop": ["7"]}
    own = read_row(row | {"prompt": [5]}, lambda: model)
    assert Rollout.parse(own) == Rollout.parse(wanted | {"prompt_token_ids": [5]})


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_arrows_json_type_is_decoded_at_any_depth(name):
    function = {"name": "f", "parameters": {"properties": {"a": {"default": None, "enum": [2**70]}}}}
    text, kind = json.dumps(function), pa.json_()

    def typed(values, plain, wanted):
        return pa.array(values, plain).cast(wanted)

    def tools(function):
        return pa.large_list(pa.struct({"type": pa.string(), "function": function, "cache": pa.string()}))

    table = pa.table(
        {
            "messages": typed([list(map(json.dumps, CHAT))], pa.list_(pa.string()), pa.list_(kind)),
            "tools": typed([[{"type": "function", "function": text}]], tools(pa.string()), tools(kind)),
            "answer": typed([text], pa.string(), kind),
            "by_name": typed([{"f": text}], pa.map_(pa.string(), pa.string()), pa.map_(pa.string(), kind)),
            "gap": typed([None], pa.string(), kind),
        }
    )
    file = io.BytesIO()
    with (pa.parquet.ParquetWriter if name == "a.parquet" else pa.ipc.new_stream)(file, table.schema) as writer:
        writer.write_table(table)
    wanted = {"messages": CHAT, "tools": [{"type": "function", "function": function}], "answer": function}
    assert rows_of(file.getvalue(), name) == [wanted | {"by_name": {"f": function}, "gap": None}]


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """Returns what a template is given for a row."""
    folder = write_tiny_model(tmp_path_factory.mktemp("echo"))
    (folder / "chat_template.jinja").write_text("{{ [messages, tools] | tojson }}")
    text = ModelText(folder)
    return lambda row: json.loads(text.decode(read_row(row, lambda: text)["prompt_token_ids"]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_sharegpt_row_is_read_without_its_answer(echo, name):
    call, tools = {"name": "f", "arguments": {"a": 1}}, [{"name": "f"}]
    said = [("human", "Hi"), ("function_call", json.dumps(call)), ("observation", "3"), ("gpt", "It is 3.")]
    chat = [{"from": sender, "value": value} for sender, value in said]
    row, file = {"conversations": chat, "system": "Be brief.", "tools": json.dumps(tools)}, io.BytesIO()
    pa.parquet.write_table(pa.Table.from_pylist([row]), file)
    table = io.StringIO()
    csv.writer(table).writerows([row, row.values()])
    (read,) = rows_of({"a.jsonl": json.dumps(row), "a.csv": table.getvalue(), "a.parquet": file.getvalue()}[name], name)
    wanted = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}], "content": ""},
        {"role": "tool", "content": "3"},
    ]
    assert echo(read) == [wanted, tools]
    assert echo({"prompt": CHAT, "conversations": chat}) == [CHAT, None]


@pytest.mark.parametrize("header", ["CONVERSATIONS", "Conversations"])
def test_a_sharegpt_column_is_found_in_any_case(echo, header):
    table = io.StringIO()
    csv.writer(table).writerows([[header], [json.dumps([{"from": "human", "value": "two"}])]])
    (read,) = rows_of(table.getvalue(), "a.csv")
    assert echo(read) == [CHAT, None]


def test_the_answer_at_a_chats_end_is_left_out_with_a_message_unless_the_row_asks_for_it(echo, caplog):
    warn_once.cache_clear()
    answered = [*CHAT, {"role": "assistant", "content": "The answer"}]
    for row in ({"messages": answered}, {"prompt": answered}, answered):
        assert echo(row) == [CHAT, None]
    assert len(caplog.messages) == 1 and "left out of the prompt" in caplog.text
    assert echo({"messages": answered, "add_generation_prompt": True}) == [answered, None]
