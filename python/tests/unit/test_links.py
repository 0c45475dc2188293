import re

from support import ROOT, pages, run

FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
# No test may call other hosts, so a link to one is checked by whoever adds it here.
OUTSIDE = {
    "https://go.dev/dl/",
    "https://github.com/cognitect/transit-format",
    "https://github.com/deeplethe/forkd",
}


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    return set(re.findall(r"\]\(([^)]+)\)", prose(page)))


def test_every_link_leads_somewhere():
    broken = []
    for page in pages():
        for link in links(page) - OUTSIDE:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *others = pages()
    assert set(others) <= {ROOT / link.partition("#")[0] for link in links(readme)}


def test_the_code_names_only_pages_that_exist():
    named = run("git", "grep", "-ohE", r"docs/[a-z/-]+\.md", cwd=ROOT).stdout.split()
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
