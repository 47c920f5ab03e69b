"""Prompts of the kinds that RL runs have: arithmetic, coding and editing, in turn."""

PROMPTS = [
    "A bakery sells 14 trays of 18 rolls in the morning and 96 rolls in the afternoon. Each roll costs 2 dollars. "
    "How much does it take in? Work it out step by step.",
    "Write a Python function that merges two sorted lists into one sorted list, and show how to call it.",
    "Correct the grammar of this paragraph and give the whole of it back: Last summer we goes to the coast with our "
    "cousins. The weather were bad for most of the week, so we stays inside and plays cards. On the last day the sun "
    "come out, and everyone runned down to the water.",
    "Solve 5x + 17 = 3x + 41 for x, and check the answer.",
    "Write a Python class for a bank account that can deposit, withdraw and report its balance.",
    "Add type hints and a docstring to this function:\n\ndef count_words(text, minimum):\n    counts = {}\n"
    "    for word in text.lower().split():\n        if len(word) >= minimum:\n"
    "            counts[word] = counts.get(word, 0) + 1\n    return counts",
    "A tank holds 840 litres. One pipe fills it at 35 litres a minute, while another drains 14 litres a minute. How "
    "long does the empty tank take to fill? Explain each step.",
    "Write a function in C that reverses a string in place.",
    "Make this email more formal: Hi team, the server was down for two hours yesterday because someone deleted the "
    "config file. It is back now. Please do not touch that folder again, and tell me if anything still looks broken.",
    "What is the sum of all the multiples of 7 between 1 and 100? Show your reasoning.",
    "Write an SQL query that lists each customer's name and total spending, from the tables customers and orders, and "
    "explain it.",
    "Rename the variables in this code to meaningful names:\n\ndef g(a):\n    b = a[0]\n    c = a[0]\n    for d in a:\n"
    "        if d < b:\n            b = d\n        if d > c:\n            c = d\n    return c - b",
]
