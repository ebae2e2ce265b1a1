# Model-written. The target goes on from an opening; <name> stands for one of the fillers.
# An empty opening leaves all to the target, which then asks what its own training data asked.
#
# A category that `draws_on` another puts the answer of an earlier row of that one for <passage>, and
# of further ones for <other>. Such an opening is the whole prompt, unless it ends with "…".
categories:
  - name: chat
    share: 14
    openings: [""]
  - name: chat
    share: 14
    openings:
      - What is
      - Why do
      - How can I
      - Can you explain
      - What is the difference between
      - Give me some advice on
      - Write a short story about
      - Write a poem about
      - Write an email to
      - Summarize
      - "Rewrite this so that it is clearer:"
      - Imagine that you are
      - Make a list of
      - Help me plan
      - I have a question about <subject>.
      - I am learning about <subject>. Can you
      - When it comes to <subject>, what
      - In <subject>, how
      - Write an article on <subject> that
      - My work involves <subject>, and I
  - name: code
    share: 19
    openings:
      - Write a <language> function that
      - Write a <language> program that
      - Write a <language> function for <technique> that
      - Implement a <language> class that
      - Create a function in <language> to
      - How do I use <technique> in <language> to
      - In <language>, how do I
      - I need <language> code for <technique>. It should
      - "Fix the bug in this <language> code:"
      - "Explain what this <language> code does:"
      - Write tests in <language> for
      - Design an algorithm that
      - Write an SQL query that
  - name: maths
    share: 14
    openings:
      - Solve
      - Calculate the
      - Find the value of
      - What is the probability that
      - Prove that
      - Simplify
      - How many
      - If a
      - A <thing> costs
      - <person> has
      - <person> bought
      - "Here is a problem in <branch>:"
      - "Solve this <branch> problem step by step:"
  - name: languages
    share: 5
    openings:
      - 请解释一下
      - 请帮我写
      - 为什么
      - ¿Puedes explicarme
      - Escribe un texto sobre
      - Peux-tu m'expliquer
      - Quelle est la différence entre
      - Kannst du mir erklären,
      - Schreibe einen Text über
      - Você pode me explicar
      - Puoi spiegarmi
      - Объясни, пожалуйста,
      - 教えてください。
      - 다음 질문에 답해 주세요.
      - اشرح لي
      - कृपया समझाइए कि
      - "Translate this into <tongue>:"
  - name: documents
    share: 10
    temperature: 0.9 # so that its names and figures can only be copied
    openings:
      - Write <genre> about <subject>, with names, dates and figures. It should
      - Write <genre> about <subject> that
      - Make up <genre> on <subject>. Mention
      - I need <genre> for my work in <subject>, about
      - Write <genre> in which
  - name: passages
    share: 17
    draws_on: documents
    openings:
      - "<passage>\n\nAccording to this text, …"
      - "Summarise this in <length>:\n\n<passage>"
      - "Here are some search results.\n\n[1] <other>\n\n[2] <passage>\n\nUse them to tell me …"
      - "Correct any mistakes, and give me the whole text back:\n\n<passage>"
      - "I was sent this:\n\n<passage>\n\nCan you tell me …"
      - "<passage>\n\nPut the <facts> from the above into JSON."
      - "Rewrite this so that it is <manner>, and keep every fact:\n\n<passage>"
      - "My notes:\n<passage>\n\n<other>\n\nWhat …"
      - "List the <facts> in this text, each with the sentence that it stands in.\n\n<passage>"
      - "<passage>\n\nWrite a reply to this that …"
      - "Turn this into <form>:\n\n<passage>"
      - "Read this and then help me.\n\n<passage>\n\nWhy …"
      - "First text:\n<other>\n\nSecond text:\n<passage>\n\nGive me the main points of each."
  - name: edits
    share: 4
    draws_on: code
    openings:
      - "<passage>\n\nChange this code so that it …"
      - "Add <addition> to this code, and show all of it:\n\n<passage>"
      - "Review this, and give me a better version:\n\n<passage>"
      - "Somebody wrote this for me:\n\n<passage>\n\nIt fails when …"
      - "<passage>\n\nWrite tests for that."
  - name: tools # where the template has them; a call gets the passage as its result
    share: 3
    draws_on: documents
    openings:
      - Look up …
      - Search our files for …
      - Find out for me …

tools:
  - name: search
    description: Searches the web and our own documents.
    parameters: {type: object, properties: {query: {type: string}}, required: [query]}
  - name: read_file
    description: Returns the text of a file.
    parameters: {type: object, properties: {path: {type: string}}, required: [path]}
  - name: look_up_record
    description: Finds the records that match a name.
    parameters:
      type: object
      properties: {name: {type: string}, limit: {type: integer}}
      required: [name]

system prompts: # for some of the chats
  - You are an expert in <subject>. Your answers are <manner>.
  - You help the customers of a company that works in <subject>. Say so if you do not know.
  - You are a careful assistant. Where it suits, answer with <form>.
  - You are a tutor. Explain each step, and end with a short summary.

on a topic:
  - I have a question about <subject>.
  - I need help with <subject>. Can you
  - When it comes to <subject>, what
  - Regarding <subject>, how do I
  - Regarding <subject>, why
  - "Here is a task on <subject>:"
  - I am working on <subject>, and
  - On the subject of <subject>, write
  - I have a problem with <subject>. My
  - "<subject>:"

fillers:
  genre: [a news report, an encyclopedia entry, a company memo, the minutes of a meeting, a long email,
    a product manual, a case study, a contract, a customer's review, a support conversation, a biography,
    a research summary, a policy, a short story]
  length: [one paragraph, three sentences, five bullet points, half its length]
  facts: [names and dates, figures, main claims, people and places, decisions]
  manner: [more formal, friendly, plain and short, easy for a child, precise]
  form: [a table, a list, questions and answers, a timeline, an outline]
  addition: [comments, error handling, type annotations, logging, checks of the input]
  language: [Python, Python, Python, Python, Python, Python, JavaScript, TypeScript, Java, C++, C, Go,
    Rust, Bash]
  technique: [strings, lists, dictionaries, recursion, sorting, searching, regular expressions, files,
    dates, JSON, trees, graphs, dynamic programming, concurrency, error handling, HTTP requests,
    matrices, numbers, parsing, caching]
  branch: [arithmetic, algebra, geometry, calculus, probability, statistics, number theory,
    combinatorics, linear algebra, trigonometry, logic]
  thing: [ticket, book, bicycle, bag of apples, shirt, meal]
  person: [A farmer, A student, A shop, A teacher, A baker, A company]
  tongue: [Chinese, Spanish, French, German, Japanese, Portuguese, Russian]
  subject: [history, physics, chemistry, biology, medicine, economics, law, philosophy, psychology,
    politics, music, film, literature, art, cooking, travel, sport, gardening, parenting, education,
    marketing, personal finance, careers, climate, astronomy, geography, engineering, networks,
    machine learning, computer security, databases, languages, religion, fitness, games, architecture,
    farming, management, ethics, statistics]
