task: generation
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: generate_until
description: "Question: What colour is grass?\nAnswer: The colour of grass is green.\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["\n\n", "Question:"], max_gen_toks: 40, do_sample: false}
filter_list:
  - name: choice
    filter:
      - function: regex
        regex_pattern: "Paris|Mercury|56|carbon dioxide|William Shakespeare|São Paulo|39|\\bdef\\b"
      - function: take_first
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
