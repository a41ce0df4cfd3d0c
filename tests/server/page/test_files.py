"""How the page's files are served."""

from tools.page_libraries import FOLDER, LIBRARIES


def test_the_page_may_load_nothing_from_elsewhere(stage):
    policy = stage.http.get("/").headers["content-security-policy"]
    sources = {word for rule in policy.split("; ") if "-src" in rule for word in rule.split()[1:]}
    assert "default-src 'none'" in policy
    assert sources == {"'none'", "'self'", "data:"}


def test_a_file_is_sent_again_only_if_it_has_changed(stage):
    first = stage.http.get("/page/libraries/markdown-it.js")
    assert first.headers["content-type"].startswith("text/javascript")
    same = {"if-none-match": first.headers["etag"]}
    assert stage.http.get("/page/libraries/markdown-it.js", headers=same).status_code == 304
    assert stage.http.get("/page/main.js", headers=same).status_code == 200


def test_only_the_pages_own_files_are_served(stage):
    for name in ("%2e%2e/__init__.py", "libraries", "missing.js"):
        assert stage.http.get(f"/page/{name}").json()["error"]["code"] == "not_found"


def test_each_library_has_the_licence_of_its_listed_version():
    found = {path.stem: path.read_text().split()[0] for path in FOLDER.glob("*.LICENSE")}
    assert found == {name: package for name, (package, _) in LIBRARIES.items()}
    assert {path.stem for path in FOLDER.glob("*.js")} == set(LIBRARIES)
