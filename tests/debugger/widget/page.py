import json


class Page:
    """Asks as the browser does, and gets what JSON lets through."""

    def __init__(self, shown, **options):
        self.backend = shown.widget(**options).backend.fork()
        self.start = self.open()

    def __getattr__(self, kind):
        answer = self.backend.handlers()[kind].answer
        return lambda **args: json.loads(json.dumps(answer(**args), allow_nan=False))

    def names(self, **args):
        return [row["name"] for row in self.rows(**args)["rows"]]
