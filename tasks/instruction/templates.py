"""Prompts for models without a chat template: Alpaca's layout, in the row's language.

The wording is model-written.
"""

from fedloom.recipe import PromptTemplate


def _template(opening: str, instruction: str, context: str, response: str) -> PromptTemplate:
    head = f"{opening}\n\n### {instruction}:\n{{instruction}}\n\n"
    tail = f"### {response}:\n"
    return PromptTemplate(
        without_input=head + tail, with_input=f"{head}### {context}:\n{{input}}\n\n{tail}"
    )


BUILT_IN_TEMPLATES = {
    "en": _template("Carry out the task below.", "Instruction", "Input", "Response"),
    "es": _template("Realiza la siguiente tarea.", "Instrucción", "Entrada", "Respuesta"),
    "de": _template("Erledige die folgende Aufgabe.", "Anweisung", "Eingabe", "Antwort"),
    "ca": _template("Fes la tasca següent.", "Instrucció", "Entrada", "Resposta"),
    "da": _template("Løs opgaven nedenfor.", "Instruktion", "Input", "Svar"),
    "sr": _template("Uradi sledeći zadatak.", "Uputstvo", "Ulaz", "Odgovor"),
    "hr": _template("Riješi sljedeći zadatak.", "Uputa", "Ulaz", "Odgovor"),
    "eu": _template("Egin beheko zeregina.", "Argibidea", "Sarrera", "Erantzuna"),
}
