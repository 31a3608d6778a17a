"""The page's Jinja template. It lives in a module because Flower's bundles drop .html files."""

import jinja2

_PAGE = """\
{% macro table(content) %}
<div class="scroll"><table{% if content.is_prose %} class="prose"{% endif %}>
<thead><tr>{% for cell in content.header %}<th>{{ cell }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in content.rows %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody>
<tfoot>{% for row in content.footer %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tfoot>
</table></div>
{% endmacro %}<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Fedloom: {{ subject }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff;
       max-width: 52rem; margin: 2.5rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.7rem; line-height: 1.25; margin: .3rem 0 1.2rem; }
h2 { font-size: 1.2rem; margin: 2.4rem 0 .3rem; }
p, dt { color: #555c66; margin: .3rem 0 .8rem; }
img { width: 100%; }
dl { display: flex; flex-wrap: wrap; gap: .6rem; }
dl div { flex: 1 0 6rem; background: #f3f5f7; border-radius: 6px; padding: .6rem .8rem; }
dt { font-size: .85rem; margin: 0; }
dd { font-size: 1.25rem; font-weight: 600; margin: 0; }
.warnings { border-left: 4px solid #E69F00; background: #fdf6e7; padding: .6rem 1rem .6rem 2rem;
            white-space: pre-line; }
.scroll, pre { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; text-align: right; border-bottom: 1px solid #e3e6ea; }
th:first-child, td:first-child { text-align: left; }
td + td { white-space: nowrap; }
th { font-size: .85rem; color: #555c66; }
.prose th, .prose td { text-align: left; vertical-align: top; white-space: pre-line;
                       font-size: .9rem; overflow-wrap: anywhere; min-width: 9rem; }
tfoot { font-weight: 600; }
details { margin-top: 2.4rem; }
details + details { margin-top: .6rem; }
pre { background: #f3f5f7; padding: 1rem; font-size: .85rem; }
</style>
</head>
<body>
<p>Fedloom: {{ subject }}</p>
<h1>{{ headline }}</h1>
<dl>{% for name, value in figures.items() %}
<div><dt>{{ name }}</dt><dd>{{ value }}</dd></div>{% endfor %}
</dl>
{% if warnings %}<ul class="warnings">{% for warning in warnings %}<li>{{ warning }}</li>\
{% endfor %}</ul>{% endif %}
{% for section in sections %}
{% if section.folded %}<details><summary>{{ section.title }}</summary>
{% else %}<h2>{{ section.title }}</h2>{% endif %}
<p>{{ section.text }}</p>
{% if section.image %}<img src="{{ section.image }}" alt="Plot: {{ section.title }}">{% endif %}
{% if section.table %}{{ table(section.table) }}{% endif %}
{% if section.folded %}</details>{% endif %}
{% endfor %}
{% if recipe %}<details><summary>Recipe and versions</summary><pre>{{ recipe }}</pre></details>
{% endif %}
</body>
</html>
"""


def render(**parts: object) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(_PAGE).render(parts)
