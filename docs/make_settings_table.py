"""Rewrites the table at the end of settings.md from the settings' own definitions."""

from pathlib import Path

from lbproxy.settings import Settings

PAGE = Path(__file__).with_name("settings.md")
HEADER = "| Name | Default | Meaning |\n| --- | --- | --- |\n"


def current_page() -> str:
    rows = []
    for name, field in Settings.model_fields.items():
        default = f"`{field.title}`" if field.title == str(field.default) else field.title
        rows.append(f"| `{name.upper()}` | {default} | {field.description} |\n")
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(current_page())
