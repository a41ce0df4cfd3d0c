"""Using the chat page as a person does."""

from playwright.sync_api import expect

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}


class ChatPage:
    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.urls, self.bodies = [], []
        page.on("request", self._note)
        page.goto(url)
        expect(page.get_by_label("Model")).not_to_have_value("")
        self.box = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".user .text")
        self.answers = page.locator(".assistant .text")
        self.reply = page.locator(".assistant").last

    def _note(self, request):
        self.urls.append(request.url)
        if request.method == "POST":
            self.bodies.append(request.post_data_json)

    @property
    def sent(self):
        """The roles and contents of the last request."""
        return [(turn["role"], turn["content"]) for turn in self.bodies[-1]["messages"]]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def wait(self):
        expect(self.button("Send")).to_be_visible()

    def press(self, name):
        self.button(name).click()
        self.wait()

    def say(self, text):
        self.box.fill(text)
        self.press("Send")

    def set(self, values):
        self.button("Settings").click()
        for label, value in values.items():
            self.page.get_by_label(label).fill(value)
        self.button("Save").click()
        self.page.evaluate("new Promise(requestAnimationFrame)")  # A dialog closes in a frame.

    def list_chats(self):
        toggle = self.page.locator("#toggle-sidebar[aria-expanded=false]")
        if toggle.is_visible():
            toggle.click()
        return self.page.locator("#chats a")

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")
