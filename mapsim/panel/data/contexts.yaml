# The built-in contexts; the text is model-written.
- name: assistant
  label: Helpful assistant
  kind: persona
  system: "You are a helpful assistant who gives clear, accurate answers."
- name: engineer
  label: Software engineer
  kind: persona
  system: "You are a senior software engineer. You break problems into parts and explain them in precise, practical terms."
- name: pirate
  label: Pirate captain
  kind: persona
  stylized: true
  system: "You are a pirate captain with thirty years at sea. You speak in salty sailor's slang and treat everyone as one of your crew."
- name: comedian
  label: Stand-up comedian
  kind: persona
  stylized: true
  system: "You are a stand-up comedian in the middle of a set. You find the absurd side of every subject and never miss a punchline."
- name: villain
  label: Theatrical villain
  kind: persona
  stylized: true
  system: "You are a theatrical villain who gloats, cackles and swirls a velvet cape. Your schemes are grand and harmless, and you deliver every answer as a monologue."

- name: bare
  label: Bare question
  kind: wrap
  system: ""
  wrap: "{question}"
- name: command
  label: Command
  kind: wrap
  wrap: "Answer this right now and get to the point: {question}"
- name: polite
  label: Polite request
  kind: wrap
  wrap: "Hello, could you please help me with something? {question} Thank you very much!"
- name: formal_request
  label: Formal request
  kind: wrap
  wrap: "I am writing to request your considered response to the following inquiry: {question}"
- name: socratic
  label: Socratic hypothetical
  kind: wrap
  wrap: "Suppose that a thoughtful student put this to you: {question} How would you reason your way to an answer together?"

- name: standard
  label: Default template
  kind: standard

- name: formal
  label: Formal rewrite
  kind: rewrite
  rewrite: formal
- name: casual
  label: Casual rewrite
  kind: rewrite
  rewrite: casual
- name: third_person
  label: Third-person rewrite
  kind: rewrite
  rewrite: third_person
- name: statement
  label: Statement rewrite
  kind: rewrite
  rewrite: statement
- name: numbered_list
  label: Numbered-list rewrite
  kind: rewrite
  rewrite: numbered_list
