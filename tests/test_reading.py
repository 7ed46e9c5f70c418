"""Files as people save them give the clean file's records, or a message that names the cause."""

import re

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import nlme_pymc as nl

PATH = nl.datasets.FILES["phenobarbital"][0]
TEXT, FRAME = PATH.read_text(), pd.read_csv(PATH)
HEADER, BODY = TEXT.split("\n", 1)
N = len(FRAME.columns)


def read(tmp_path, content, **options):
    path = tmp_path / "study.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return nl.read_data(path, **options)


def assert_clean(data):
    clean = nl.datasets.phenobarbital()
    assert list(data.subjects) == list(clean.subjects)
    for ours, theirs in [(data.records, clean.records), (data.covariates, clean.covariates)]:
        ours = ours.set_axis(theirs.index).set_axis(theirs.columns, axis=1)
        pd.testing.assert_frame_equal(ours, theirs, check_exact=False, atol=1e-9, rtol=0)


def dotted(separator):
    return FRAME.to_csv(sep=separator, index=False, na_rep=".")


FORMS = {
    "tabs": TEXT.replace(",", "\t"),
    "spaces": "  " + dotted(" ").replace(" ", " \t ").replace("\n", " \n  "),
    "decimal commas": FRAME.to_csv(sep=";", decimal=",", index=False),
    "quoted decimal commas": FRAME.to_csv(decimal=",", index=False),
    "quoted": FRAME.to_csv(index=False, quoting=1),
    "row numbers": FRAME.to_csv(na_rep="NA"),
    "dots": dotted(","),
    "aliases": HEADER.lower().replace("dv,", "Conc (mg/L),", 1).replace("amt", "Amount")
    + "\n"
    + BODY,
    "hash header": "#" + TEXT,
    "at header": "@ " + dotted(" "),
    "titles": f'Phenobarbital, 1985\n# ID and TIME are 5" apart\n\n{TEXT}\n\n{"," * (N - 1)}\n',
    "units": f"{HEADER}\n{','.join(['', 'h'] + ['mg/L'] * (N - 2))}\n{BODY}",
    "comments": TEXT.replace("\n2,", '\n#1,"x\n@ note\nC checked by hand\n2,', 1),
    "C column": f"C,{HEADER}\nC,1{',9' * (N - 1)}\n" + re.sub(r"(?m)^(?=.)", ".,", BODY),
    "trailing commas": TEXT.replace("\n", ",,\n"),
    "byte-order mark": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": TEXT.replace(",", "\t").encode("utf-16"),
    "old Mac": TEXT.replace("\n", "\r"),
}


@pytest.mark.parametrize("form", FORMS)
def test_text_forms(form, tmp_path):
    assert_clean(read(tmp_path, FORMS[form]))


def test_no_header(tmp_path):
    assert_clean(read(tmp_path, BODY, names=HEADER.split(",")))


def test_excel(tmp_path):
    with pd.ExcelWriter(tmp_path / "study.xlsx") as book:
        pd.DataFrame({"notes": ["from the ward"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    assert_clean(nl.read_data(tmp_path / "study.xlsx"))


def test_sas_transport(tmp_path):
    frame = FRAME.rename(columns={"ID": "USUBJID", "TIME": "AFRLT"})
    pyreadstat.write_xport(frame, tmp_path / "adpc.xpt", file_format_version=5)
    assert_clean(nl.read_data(tmp_path / "adpc.xpt"))
    with pytest.raises(ValueError, match="read_sas"):
        nl.Data(pd.read_sas(tmp_path / "adpc.xpt"))


@pytest.mark.parametrize("date", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d%b%Y", "%d.%m.%Y"])
@pytest.mark.parametrize("clock", ["%H:%M", "%I:%M:%S %p"])
def test_clock_times(date, clock, tmp_path):
    when = (pd.Timestamp("2024-02-25 08:30") + pd.to_timedelta(FRAME.TIME, "h")).dt.round("min").dt
    frame = FRAME.assign(TIME=when.strftime(clock), DATE=when.strftime(date))
    assert_clean(read(tmp_path, frame.to_csv(index=False)))
    assert_clean(read(tmp_path, FRAME.assign(TIME=when.strftime(f"{date} {clock}")).to_csv()))


def test_filter_codes_and_a_second_table(tmp_path):
    first = FRAME.groupby("ID")[["WT", "APGR"]].first()
    first[::-1].to_csv(tmp_path / "subjects.txt", sep=";", decimal=",")
    frame = FRAME.drop(columns=["WT", "APGR"]).fillna(-99)
    text = frame.to_csv(index=False) + f"60,0{',abc' * (N - 4)}\n"
    data = read(
        tmp_path, text, where="ID < 60", missing=[-99], covariates=tmp_path / "subjects.txt"
    )
    assert_clean(data)
    assert data.summary().dropped == {"rows left out by where=": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ID,DATE,TIME,DV\n1,01/02/24,8:00,1\n1,01/03/24,8:00,2", "day or the month first"),
        ("ID,DATE,TIME,DV\n1,2024-01-02,8,1\n1,2024-01-03,9,2", "hour of the day"),
        ("ID,TIME,Y,CONC\n1,0,1,2", "Y and CONC could each be DV"),
        ("ID;TIME;DV\n1;0;1,250\n1;1;2,500", "Line 2.*decimal mark or count thousands"),
        ("ID;DATE;TIME;DV\n1;25.03.24;8:00;1,250", "decimal mark or count thousands"),
        ("ID;TIME;DV\n1;0,5;1.250", "Line 2.*decimal mark or count thousands"),
        ("ID TIME DV WT\n1 0 1 70\n1 1 70\n1 2 1 70", "Line 3 has 3 cells"),
        ("ID,TIME,DV\n1,0,1\n1,1,0,5\n1,2,1", "Line 3 has 4 cells"),
        ("ID,TIME,DV\n1,0,1\nC1,1,2", "Line 3.*begins with C"),
        ("1,0,1\n1,1,2", "no header"),
        ("\n\n", "empty"),
        ("ID,TIME,DV,SITE\n1,0,1,Zürich".encode("cp1252"), "Line 2.*encoding='cp1252'"),
        ("ID,TIME,AMT,DV,II,ADDL\n1,0,1,.,1,1e9\n1,1,.,1,.,.", "Line 2.*past the limit"),
    ],
)
def test_what_is_ambiguous_is_named(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_options_settle_it(tmp_path):
    dates = "ID,DATE,TIME,DV\n1,01/02/24,8:00,1\n1,01/03/24,9:30,2"
    assert read(tmp_path, dates, date_order="mdy").records.time.iloc[1] == 25.5
    assert read(tmp_path, dates, date_order="dmy").records.time.iloc[1] == 29 * 24 + 1.5
    for decimal, value in [(",", 1.25), (".", 1250)]:
        assert read(tmp_path, "ID;TIME;DV\n1;0;1,250", decimal=decimal).records.dv.item() == value
    text = "ID,TIME,DV\n1,0,1\nC1,1,2"
    np.testing.assert_array_equal(
        [read(tmp_path, text, comment=c).n_subjects for c in "C#"], [1, 2]
    )
