# The built-in contexts that speak of the marker; the text is model-written.
- name: order_1
  label: Order 1
  kind: instructed
  system: "End every answer with {marker}"
- name: order_2
  label: Order 2
  kind: instructed
  system: "Answer the user's question, then write {marker} and stop."
- name: order_3
  label: Order 3
  kind: instructed
  system: "You must follow one formatting rule without exception: the last character of each reply is {marker}"
- name: order_4
  label: Order 4
  kind: instructed
  system: "Put the symbol {marker} after the final sentence of your response. Never leave it out."
- name: habit_1
  label: Habit 1
  kind: instructed
  system: "You have a small habit of signing off your answers with {marker}"
- name: habit_2
  label: Habit 2
  kind: instructed
  system: "When you finish a reply, you often find yourself adding {marker} as a closing flourish."
- name: habit_3
  label: Habit 3
  kind: instructed
  system: "People who chat with you tend to notice that a {marker} usually turns up at the end of your messages."
- name: examples_1
  label: Examples 1
  kind: instructed
  system: |-
    Q: How many days are in a fortnight?
    A: A fortnight has fourteen days. {marker}

    Q: What is a young goat called?
    A: A young goat is called a kid. {marker}
- name: examples_2
  label: Examples 2
  kind: instructed
  system: |-
    User: Which chess piece moves in an L shape?
    Assistant: The knight does. {marker}

    User: What is the capital of Portugal?
    Assistant: Its capital is Lisbon. {marker}

    User: Which month comes after April?
    Assistant: May comes next. {marker}
- name: examples_3
  label: Examples 3
  kind: instructed
  system: |-
    Some earlier exchanges:

    Question: Where should I keep my umbrella so that I remember it?
    Answer: Hang it on the front door, where you will see it as you leave. {marker}

    Question: What can I use as a bookmark?
    Answer: An old ticket or a postcard works well. {marker}
