// Cards for gates and questions.

// Ctrl+Enter sends a form. On a card it presses only the button that has the focus.
document.addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
  if (key !== "Enter" || !(ctrlKey || metaKey) || !target.form) return;
  if (!target.form.matches(".gate") && !target.matches("button")) target.form.querySelector("button.primary")?.click();
});
