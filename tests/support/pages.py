"""Finds things on the server's pages."""

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def step(page, id):
    return page.locator(f"[data-step={id}]").get_by_role("img")
